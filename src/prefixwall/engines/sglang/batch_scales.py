"""Has SGLang's layers scale activations token by token, and refuses those that cannot."""

from collections.abc import Callable
from typing import Any

from prefixwall.engines.batch_scales import refuse_batch_scales

_REMEDY = "Use a checkpoint with static scales, or with blocks of 128 by 128."


def load_model(load: Callable[..., None], runner: Any) -> None:
    import torch

    load(runner)
    device = "rocm" if torch.version.hip else runner.device
    layers = [name for name, layer in runner.model.named_modules() if _must_refuse(layer, device)]
    refuse_batch_scales(layers, _REMEDY)


def _must_refuse(layer: Any, device: str) -> bool:
    method: Any = getattr(layer, "scheme", None) or getattr(layer, "quant_method", None)
    if _is_dynamic_per_tensor(layer, "w13_"):
        # Experts scale activations per token only if they scale weights per channel, or on AITER.
        return not (hasattr(method, "runner") and method.runner.runner_backend.is_aiter())
    if device == "rocm" and _is_dynamic_per_tensor(layer, ""):
        # On other hardware, dense layers always scale per token.
        if hasattr(method, "use_per_token_if_dynamic"):
            method.use_per_token_if_dynamic = True
            return False
        is_compressed = type(method).__name__.startswith("CompressedTensors")
        return not (is_compressed or getattr(method, "per_token", False))
    # Latent attention multiplies by these FP8 weights with one scale, unless DeepGEMM does it.
    if device not in ("cpu", "rocm") and _is_fp8(getattr(layer, "w_kc", None)):
        return not getattr(layer, "use_deep_gemm_bmm", False)
    return False


def _is_dynamic_per_tensor(layer: Any, prefix: str) -> bool:
    """Whether it has FP8 weights with one scale for each matrix, and no fixed activation scale."""
    weight, scale, input_scale = (
        getattr(layer, prefix + name, None) for name in ("weight", "weight_scale", "input_scale")
    )
    if weight is None or scale is None or input_scale is not None:
        return False
    return _is_fp8(weight) and bool(scale.numel() == weight.shape[:-2].numel())


def _is_fp8(weight: Any) -> bool:
    return "float8" in str(getattr(weight, "dtype", ""))
