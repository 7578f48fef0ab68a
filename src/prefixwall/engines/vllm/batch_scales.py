"""Has vLLM's workers scale activations token by token, and refuses the layers that cannot."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

from prefixwall.engines.batch_scales import refuse_batch_scales

# These are given the setting for one scale, but quantize weights alone, or token by token.
_HARMLESS_KERNELS = re.compile("^CPU|Humming|Marlin|W8A16")
_REMEDY = "Use static, block or per-token scales. vLLM 0.35 and later have per-token FP8 experts."


def install() -> None:
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    # Stock has no such method, and passes the call on to its worker.
    WorkerWrapperBase.load_model = load_model


def load_model(wrapper: Any, *args: Any, **options: Any) -> None:
    worker = wrapper.worker
    if worker.vllm_config.quant_config is None:
        worker.load_model(*args, **options)
        return
    with scales_for_each_token():
        worker.load_model(*args, **options)
    layers = [name for name, layer in worker.get_model().named_modules() if scales_batch(layer)]
    refuse_batch_scales(layers, _REMEDY)


@contextlib.contextmanager
def scales_for_each_token() -> Iterator[None]:
    """FP8 layers that are built in here get per-token scales, if vLLM has a kernel for them."""
    from vllm.model_executor.layers.quantization import fp8
    from vllm.model_executor.layers.quantization.online import fp8 as online

    with contextlib.ExitStack() as patches:
        for module, experts in (
            (fp8, fp8.Fp8MoEMethod),
            (online, online.Fp8PerTensorOnlineMoEMethod),
        ):
            for owner, name, prefer in (
                (module, "init_fp8_linear_kernel", _per_token_kernel),
                (experts, "__init__", _per_token_experts),
            ):
                patches.enter_context(
                    patch.object(owner, name, prefer(getattr(owner, name), module))
                )
        yield


def _per_token_kernel(choose: Callable[..., Any], module: Any) -> Callable[..., Any]:
    def choose_per_token(**options: Any) -> Any:
        kernel = choose(**options)
        if _kernel_scales_batch(kernel):
            with contextlib.suppress(ValueError):
                return choose(**options | {"activation_quant_key": module.kFp8DynamicTokenSym})
        return kernel

    return choose_per_token


def _per_token_experts(build: Callable[..., None], module: Any) -> Callable[..., None]:
    """Takes the branch that VLLM_BATCH_INVARIANT takes, without that mode's other costs."""

    def build_per_token(method: Any, *args: Any, **options: Any) -> None:
        with (
            contextlib.suppress(NotImplementedError, ValueError),
            patch.object(module, "kFp8DynamicTensorSym", module.kFp8DynamicTokenSym),
        ):
            build(method, *args, **options)
        if not (getattr(method, "per_act_token_quant", False) and hasattr(method, "experts_cls")):
            build(method, *args, **options)

    return build_per_token


def scales_batch(layer: Any) -> bool:
    import torch

    method = getattr(layer, "quant_method", None)
    experts = getattr(method, "moe_quant_config", None)
    # The four-bit and MX types go by a string, and always have a scale for each small block.
    if experts and (isinstance(experts.quant_dtype, torch.dtype) or experts.quant_dtype == "fp8"):
        return bool(experts.is_per_tensor) and experts.a1_scale is None
    # TorchAO keeps its settings in the weight.
    if torchao := getattr(getattr(layer, "weight", None), "act_quant_kwargs", None):
        return "PerTensor" in repr(getattr(torchao, "granularity", None))
    owners = (method, getattr(layer, "scheme", None))
    parts = (part for owner in owners for part in getattr(owner, "__dict__", {}).values())
    return any(map(_kernel_scales_batch, parts))


def _kernel_scales_batch(kernel: Any) -> bool:
    quantizer = getattr(kernel, "quant_fp8", None)
    if quantizer is None or _HARMLESS_KERNELS.search(type(kernel).__name__):
        return False
    return not quantizer.static and bool(quantizer.group_shape.is_per_tensor())
