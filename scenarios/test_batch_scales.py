"""vLLM loads a model with dynamic FP8 on a CPU, where stock takes one scale for a batch."""

import os
import subprocess
import sys

from prefixwall.config.editing import set_keys
from prefixwall.lab.managed_server import ManagedServer

PER_TOKEN_KERNEL = "ChannelWiseTorchFP8ScaledMMLinearKernel"
LOAD = """
import sys, torch
from vllm import _custom_ops, distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model
from vllm.v1.worker.worker_base import WorkerWrapperBase
from prefixwall import SMALL_MODEL

# The CPU build lacks the kernel that quantizes weights, so no server can load this model.
_custom_ops.scaled_fp8_quant = lambda weight, scale: (weight.to(torch.float8_e4m3fn), scale)
fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
overrides = {"num_hidden_layers": 1, "quantization_config": fp8}

class Worker:
    vllm_config = EngineArgs(
        SMALL_MODEL, dtype="float16", load_format="dummy", hf_overrides=overrides
    ).create_engine_config()

    def load_model(self):
        self.model = get_model(vllm_config=self.vllm_config)

    def get_model(self):
        return self.model

wrapper = WorkerWrapperBase()
wrapper.worker = Worker()
with set_current_vllm_config(Worker.vllm_config):
    distributed.init_distributed_environment(1, 0, sys.argv[1], 0, "gloo")
    distributed.ensure_model_parallel_initialized(1, 1)
    wrapper.load_model()
print(type(wrapper.model.model.layers[0].mlp.down_proj.quant_method.fp8_linear).__name__)
"""


def load(folder, config="", disabled=""):
    (meeting := folder / "ranks").unlink(missing_ok=True)
    env = {"PREFIXWALL_CONFIG": str(config), "VLLM_DISABLED_KERNELS": disabled}
    env |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-c", LOAD, meeting.as_uri()]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)


def test_the_per_token_kernel_takes_the_place_of_stocks(tmp_path):
    assert load(tmp_path).stdout.split()[-1].startswith("PerTensor")
    assert load(tmp_path, ManagedServer(tmp_path, 1).config).stdout.split()[-1] == PER_TOKEN_KERNEL


def test_without_that_kernel_the_model_is_refused_until_the_risk_is_accepted(tmp_path):
    config = ManagedServer(tmp_path, 1).config

    refused = load(tmp_path, config, disabled=PER_TOKEN_KERNEL)
    set_keys(config, accept_risks=["batch-scales"])
    accepted = load(tmp_path, config, disabled=PER_TOKEN_KERNEL)

    assert refused.returncode != 0
    assert "4 of the model's layers" in refused.stderr
    assert 'accept_risks = ["batch-scales"]' in refused.stderr
    assert accepted.returncode == 0
