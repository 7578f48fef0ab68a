"""Stand-ins with the shapes that SGLang's source gives FP8 layers. Real ones need a GPU."""

from types import SimpleNamespace

import pytest
import torch

from prefixwall.engines.sglang.batch_scales import _must_refuse

FP8 = torch.empty(4, 8, 8, dtype=torch.float8_e4m3fn)
DENSE = {"weight": FP8[0], "weight_scale": torch.ones(1)}
EXPERTS = {"w13_weight": FP8, "w13_weight_scale": torch.ones(4)}


@pytest.mark.parametrize(
    ("layer", "device", "refused"),
    [
        (EXPERTS, "cuda", True),
        (EXPERTS | {"w13_input_scale": torch.ones(1)}, "cuda", False),
        (EXPERTS | {"w13_weight_scale": torch.ones(4, 8, 1)}, "cuda", False),
        (EXPERTS | {"w13_weight_scale": torch.ones(1, 8, 1)}, "cuda", False),
        ({"w13_weight": FP8, "w13_weight_scale_inv": torch.ones(4, 2, 2)}, "cuda", False),
        (DENSE, "cuda", False),
        (DENSE, "rocm", True),
        (DENSE | {"input_scale": torch.ones(1)}, "rocm", False),
        ({"w_kc": FP8}, "cuda", True),
        ({"w_kc": FP8, "use_deep_gemm_bmm": True}, "cuda", False),
        ({"w_kc": FP8.bfloat16()}, "cuda", False),
    ],
)
def test_only_one_dynamic_scale_is_refused(layer, device, refused):
    assert _must_refuse(SimpleNamespace(**layer), device) is refused


def test_a_dense_layer_is_switched_to_its_per_token_path():
    method = SimpleNamespace(use_per_token_if_dynamic=False)

    assert not _must_refuse(SimpleNamespace(**DENSE, quant_method=method), "rocm")
    assert method.use_per_token_if_dynamic
