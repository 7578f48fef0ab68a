"""Whole deployments: too slow for the test suite, and they need nginx and other programs."""

import pytest

from tests.conftest import servers  # noqa: F401


@pytest.fixture
def alone(servers):  # noqa: F811
    servers.stop()
