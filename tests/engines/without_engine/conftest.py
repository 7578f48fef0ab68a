import contextlib
import logging

import pytest

from tests.engines.without_engine.deployment import DeploymentWithoutEngine


@pytest.fixture
def new_deployment(tmp_path):
    with contextlib.ExitStack() as stack:

        def new(*arguments, **settings):
            deployment = DeploymentWithoutEngine(tmp_path, *arguments, **settings)
            return stack.enter_context(contextlib.closing(deployment))

        yield new


@pytest.fixture
def log(caplog, monkeypatch):
    """PrefixWall's own, whatever an earlier test has done to its logger."""
    monkeypatch.setattr("prefixwall.logs._last_logged", {})
    monkeypatch.setattr(logging.getLogger("prefixwall"), "propagate", True)
    caplog.set_level("INFO", "prefixwall")
    return caplog
