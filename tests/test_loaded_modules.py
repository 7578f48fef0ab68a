"""What each kind of process really imports. import-linter cannot see an import made by name."""

import subprocess
import sys

import pytest

TOOLS = {
    *("prefixwall.audit", "prefixwall.lab", "prefixwall.replay", "prefixwall.paper"),
    *("matplotlib", "pyarrow", "rich", "scipy"),
}
API_LIBRARIES = {"sqlalchemy", "jwt", "httpx", "starlette", "aiohttp"}
COMMAND = "from prefixwall.cli.main import build_app; build_app({!r})"


def loaded_by(code):
    listing = f"{code}\nimport sys; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", listing], text=True).split())


@pytest.mark.parametrize(
    "code",
    [
        "import prefixwall.engines.vllm.plugin, prefixwall.engines.vllm.engine_hooks",
        "import prefixwall.engines.sglang.plugin, prefixwall.engines.sglang.hooks",
        # vLLM may fork its engine from the process that has parsed this command.
        f"{COMMAND.format('serve')}; import prefixwall.engines.vllm.launch",
    ],
)
def test_an_engines_process_loads_neither_the_api_half_nor_the_tools(code):
    assert not loaded_by(code) & (TOOLS | API_LIBRARIES)


@pytest.mark.parametrize(
    "code",
    [
        f"{COMMAND.format('serve')}; import prefixwall.middleware",
        f"{COMMAND.format('serve')}; import prefixwall.engines.sglang.adapter",
        f"{COMMAND.format('gateway')}; import prefixwall.gateway.server",
    ],
)
def test_a_serving_process_loads_no_tool(code):
    # httpx imports rich for its own command line, if that is installed.
    assert not loaded_by(code) & (TOOLS - {"rich"})


def test_replay_does_not_wait_for_the_database_s_library():
    assert "sqlalchemy" not in loaded_by("import prefixwall.replay.runner")


def test_the_listing_sees_the_tools_where_they_are_loaded():
    assert {"prefixwall.lab", "matplotlib"} <= loaded_by("import prefixwall.lab.bench.setup")
