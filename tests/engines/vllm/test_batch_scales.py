"""vLLM's own FP8 kernels and settings, on a CPU. scenarios/test_batch_scales.py has servers."""

import contextlib
import os
from types import SimpleNamespace

import pytest

from prefixwall.engines.vllm.batch_scales import scales_batch, scales_for_each_token


@pytest.fixture(autouse=True)
def _vllm_config(monkeypatch):
    # Importing vLLM here sets variables that later servers must not inherit.
    monkeypatch.setattr("os.environ", os.environ.copy())
    import torch
    from vllm.config import VllmConfig, set_current_vllm_config

    with set_current_vllm_config(VllmConfig()), torch.compiler.set_stance("force_eager"):
        yield


def dense_layer(activations):
    import torch
    from vllm.model_executor.layers.quantization import fp8

    kernel = fp8.init_fp8_linear_kernel(
        activation_quant_key=getattr(fp8, activations),
        weight_quant_key=fp8.kFp8StaticTensorSym,
        input_dtype=torch.float16,
        out_dtype=torch.float16,
        weight_shape=(48, 48),
    )
    return SimpleNamespace(
        quant_method=SimpleNamespace(fp8_linear=kernel),
        weight=torch.linspace(-2, 2, 48 * 48).view(48, 48).to(torch.float8_e4m3fn).t(),
        weight_scale=torch.tensor(1.0),
        input_scale=torch.tensor(0.1) if "Static" in activations else None,
    )


@pytest.mark.parametrize(
    ("activations", "loading", "leaks"),
    [
        ("kFp8DynamicTensorSym", contextlib.nullcontext, True),
        ("kFp8DynamicTensorSym", scales_for_each_token, False),
        ("kFp8DynamicTokenSym", contextlib.nullcontext, False),
        ("kFp8StaticTensorSym", scales_for_each_token, False),
    ],
)
def test_a_layer_is_found_exactly_if_a_neighbour_changes_its_output(activations, loading, leaks):
    import torch

    with loading():
        layer = dense_layer(activations)
    own = torch.linspace(-1, 3, 48, dtype=torch.float16)

    def beside(neighbour):
        return layer.quant_method.fp8_linear.apply_weights(layer, torch.stack([own, neighbour]))[0]

    assert torch.equal(beside(own), beside(7 * own)) is not leaks
    assert scales_batch(layer) is leaks


def test_only_experts_with_one_dynamic_scale_are_found():
    import torch
    from vllm.model_executor.layers.fused_moe import config

    one = torch.ones(1)

    def is_found(settings):
        return scales_batch(
            SimpleNamespace(quant_method=SimpleNamespace(moe_quant_config=settings))
        )

    assert is_found(config.fp8_w8a8_moe_quant_config(one, one))
    assert is_found(config.int8_w8a8_moe_quant_config(one, one, None, None))
    assert not is_found(config.fp8_w8a8_moe_quant_config(one, one, a1_scale=one, a2_scale=one))
    assert not is_found(config.fp8_w8a8_moe_quant_config(one, one, per_act_token_quant=True))
    assert not is_found(config.fp8_w8a8_moe_quant_config(one, one, block_shape=[128, 128]))
    assert not is_found(config.fp8_w8a16_moe_quant_config(one, one))
    assert not is_found(config.FusedMoEQuantConfig.make("nvfp4"))
    assert not is_found(config.FUSED_MOE_UNQUANTIZED_CONFIG)
