import pytest

from prefixwall.approvals.entries import Owner
from prefixwall.suggestions.review import Review
from testbed.catalogues import SECRET, FakeReplica


@pytest.fixture
def catalogue(database_url):
    with Review.open(database_url, SECRET) as opened:
        yield opened


@pytest.fixture
def new_replica(database_url):
    made = []

    def make(secret=SECRET, **options):
        made.append(FakeReplica(database_url, secret, **options))
        return made[-1]

    yield make
    for replica in made:
        replica.follower.stop()


@pytest.fixture
def replica(catalogue, new_replica):
    return new_replica()


@pytest.fixture
def publish(catalogue):
    def approve(text, **options):
        with catalogue.deciding("a publisher") as (decider, _):
            return decider.approve(text, Owner.PUBLISHER, **options)

    return approve
