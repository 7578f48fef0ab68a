"""Audits a real engine directly, where it must leak, and behind the gateway, where it must not.

    ./run python -m benchmarks.audit_gateway vllm|sglang FOLDER [any flag of `prefixwall audit`]

The results, pages and logs go to FOLDER.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.audit_servers import CLEAN, LEAK, PREFIXWALL, audit
from prefixwall import SMALL_MODEL
from prefixwall.lab.local_server import SMALL_MODEL_FLAGS, local_server, serve_command
from testbed import sglang
from testbed.configs import add_keys

ENVIRONMENT = {"VLLM_ENABLE_RESPONSES_API_STORE": "1", **sglang.ENV}


def engine_command(kind: str) -> list[str]:
    if kind == "vllm":
        return serve_command(SMALL_MODEL, SMALL_MODEL_FLAGS, None)
    return sglang.serve_command((), None)


def main(kind: str, folder: Path, flags: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with (
        TemporaryDirectory() as private,
        local_server(engine_command(kind), folder / f"{kind}.log", ENVIRONMENT) as engine,
    ):
        config = Path(private) / "prefixwall.toml"
        keys = add_keys(config, ["victim", "prober"])
        command = [*PREFIXWALL, "gateway", "--upstream", engine.url, "--kind", kind]
        with local_server([*command, "--config", str(config)], folder / "gateway.log") as gateway:
            audit(folder, f"{kind}-direct", engine.url, keys, LEAK, *flags)
            audit(folder, f"{kind}-behind-gateway", gateway.url, keys, CLEAN, *flags)


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in ("vllm", "sglang"):
        sys.exit(__doc__)
    main(sys.argv[1], Path(sys.argv[2]).absolute(), sys.argv[3:])
