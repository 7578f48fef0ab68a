"""The pytest plugin of tests/ and scenarios/: gives each test the server that its marker names."""

import os
from collections import Counter

import pytest

from testbed.postgresql import programs, running_postgresql
from testbed.servers import SGLANG, SPECS

pytest.register_assert_rewrite("testbed.demos")

# For tests that start servers of their own, with the shared one stopped.
OWN = "own"
# SGLang is slow to start. Unless TEST_ALL_SGLANG=1, it runs only the tests with this marker, and
# only on its one protected server.
core = pytest.mark.core
_CORE_SPEC = SPECS["sglang-isolate"]
SGLANG_IS_SLOW = (
    "SGLang is slow to start. Run: TEST_ALL_SGLANG=1 ./run pytest -n0 tests/engines -k sglang"
)


def on(name, *values):
    """A parameter set that runs on the named server."""
    return pytest.param(*values, marks=pytest.mark.engine(name), id=name)


def _engine_of(item):
    """A test names its server in a marker, which a parameter may carry.

    A contract test names vLLM's, and its `engine` parameter may choose SGLang's of the same kind.
    """
    if (marker := item.get_closest_marker("engine")) is None:
        return None
    on_sglang = hasattr(item, "callspec") and item.callspec.params.get("engine") == SGLANG
    return f"{SGLANG}-{marker.args[0]}" if on_sglang else marker.args[0]


def _is_left_out(item):
    spec = SPECS.get(_engine_of(item))
    if spec is None or spec.engine != SGLANG or os.environ.get("TEST_ALL_SGLANG") == "1":
        return False
    return spec != _CORE_SPEC or not item.get_closest_marker(core.name)


def pytest_configure(config):
    config.addinivalue_line("markers", "core: runs on SGLang even without TEST_ALL_SGLANG=1")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    """One worker runs all the engine tests, server by server, while another runs the rest."""
    for item in filter(_is_left_out, items):
        item.add_marker(pytest.mark.skip(SGLANG_IS_SLOW))
    for item in filter(_engine_of, items):
        item.add_marker(pytest.mark.xdist_group("engine"))
    yield
    order = [*SPECS, OWN, None]
    items.sort(key=lambda item: order.index(_engine_of(item)))


def pytest_terminal_summary(terminalreporter):
    """One line for each reason. pytest's own `-rs` has one for each place in the code."""
    skips = terminalreporter.stats.get("skipped", ())
    if reasons := Counter(each.longrepr[2].removeprefix("Skipped: ") for each in skips):
        terminalreporter.section("skipped, and why")
        for reason, count in reasons.most_common():
            terminalreporter.line(f"{count:5}  {reason}")


@pytest.fixture(autouse=True)
def _clean_slate(request, monkeypatch, servers):
    for name in [name for name in os.environ if name.startswith("PREFIXWALL_")]:
        monkeypatch.delenv(name)
    if _engine_of(request.node) in (OWN, None):
        servers.stop()


@pytest.fixture
def server(request, servers):
    return servers.get(_engine_of(request.node))


@pytest.fixture(scope="session")
def postgresql():
    if programs() is None:
        (pytest.fail if os.environ.get("TEST_NEEDS_POSTGRESQL") else pytest.skip)(
            "PostgreSQL is not installed. On Debian: apt-get install postgresql"
        )
    with running_postgresql() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    """An empty database of each kind."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/prefixwall.db"
    return request.getfixturevalue("postgresql").emptied_database()
