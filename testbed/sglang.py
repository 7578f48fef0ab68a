"""Real SGLang on a CPU, in an environment of its own, with this checkout's PrefixWall."""

import functools
import os
import tempfile
from pathlib import Path

from filelock import FileLock
from huggingface_hub import snapshot_download

from prefixwall import SMALL_MODEL
from testbed.environments import ROOT, sglang_environment, uv

FLAGS = (
    *("--device=cpu", "--attention-backend=torch_native", "--sampling-backend=pytorch"),
    *("--disable-overlap-schedule", "--enable-cache-report"),
    *("--dtype=float32", "--max-total-tokens=16384", "--context-length=2048"),
)
# Enough to count hits.
ONE_LAYER = ("--load-format=dummy", '--json-model-override-args={"num_hidden_layers": 1}')
# So small that serving it is nearly all SGLang's own work.
TINY_MODEL = (
    "--load-format=dummy",
    '--json-model-override-args={"num_hidden_layers": 1, "hidden_size": 32, "head_dim": 32, '
    '"intermediate_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1}',
)
ENV = {"PYTHONPATH": os.pathsep.join([str(ROOT / "src"), str(ROOT / "tests" / "sglang_on_cpu")])}


@functools.cache
def environment():
    """Our wheel gives it the entry point and our dependencies. `ENV` gives it the code."""
    sglang = sglang_environment()
    with FileLock(sglang.folder / "prefixwall.lock"):
        project, stamp = (ROOT / "pyproject.toml").read_text(), sglang.folder / "pyproject.copy"
        if not stamp.exists() or stamp.read_text() != project:
            with tempfile.TemporaryDirectory() as dist:
                uv("build", "--wheel", "--out-dir", dist, ROOT, cwd=dist)
                sglang.install("--reinstall-package=prefixwall", *Path(dist).glob("*.whl"))
            stamp.write_text(project)
    return sglang


@functools.cache
def model_folder():
    """The small model, perhaps without weights. Given a name, SGLang asks the hub for 12 s."""
    return snapshot_download(SMALL_MODEL, allow_patterns=["*.json", "*.txt"])


def serve_command(flags, config, model=SMALL_MODEL):
    """The command for `prefixwall serve` or, with no config, for stock SGLang."""
    python = environment().program("python")
    if config is None:
        return [python, "-m", "sglang.launch_server", "--model-path", model, *FLAGS, *flags]
    ours = ["-m", "prefixwall", "serve", model, "--engine", "sglang", "--config", str(config)]
    return [python, *ours, *FLAGS, *flags]


def forking(command):
    """The same command, quicker to start. Its scheduler inherits the hooks, and loads no plugin."""
    python, _, *module_and_flags = command
    return [python, "-P", str(ROOT / "testbed" / "forking.py"), *module_and_flags]
