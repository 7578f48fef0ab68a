"""PrefixWall as users install it: outside the checkout, beside an official vLLM wheel.

TEST_VLLM_VERSION names the release. It runs without kernels, on a cache with a full and a
sliding-window layer.
"""

import os

from prefixwall import SMALL_MODEL
from prefixwall.engines.vllm.switches import MIDDLEWARE
from testbed.environments import ROOT, Environment, uv
from testbed.servers import BLOCK, NO_KERNELS, running

VERSION = os.environ.get("TEST_VLLM_VERSION", "0.36.0")
FLAGS = [
    *(SMALL_MODEL, f"--block-size={BLOCK}", "--max-model-len=2048", "--enforce-eager"),
    *("--no-async-scheduling", "--enable-prompt-tokens-details"),
]


def install_beside_vllm(dist):
    """The environment with our wheel in it, and its packages from before."""
    environment = Environment(f"vllm-{VERSION}")
    environment.install("--exact", f"vllm=={VERSION}")
    before = environment.packages()
    uv("build", "--wheel", "--out-dir", dist, ROOT, cwd=dist)
    environment.install("--reinstall-package=prefixwall", *dist.glob("*.whl"))
    return environment, before


def own_command_line(environment, admin, *flags, env=None):
    command = [environment.program("vllm"), "serve", *FLAGS, "--middleware", MIDDLEWARE, *flags]
    return running(
        command,
        admin,
        env={**NO_KERNELS, "PREFIXWALL_CONFIG": str(admin.config), **(env or {})},
    )
