import pytest

from prefixwall.store.database import Database


@pytest.fixture
def opened():
    """Like `Database`, and closes each after the test."""
    databases = []

    def open_one(url, is_follower=False):
        databases.append(Database(url, is_follower))
        return databases[-1]

    yield open_one
    for each in databases:
        each.close()
