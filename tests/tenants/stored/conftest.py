import asyncio
import contextlib
import threading

import pytest

from prefixwall.config.editing import edit, set_keys
from prefixwall.config.keys import Role
from prefixwall.config.reading import load_config
from prefixwall.store.database import Database
from prefixwall.tenants.deployment import LiveDeployment
from prefixwall.tenants.stored.registry import TenantRegistry
from testbed.configs import add_key
from testbed.gateways import wait_for
from tests.commands import prefixwall


class Site:
    """One replica that follows a database, and an operator who changes that."""

    def __init__(self, folder, url, tenants=(), gateways=(), **settings):
        self.path = folder / "prefixwall.toml"
        add_key(self.path, "operator", Role.OPERATOR)
        tables = {
            name: {"id": f"{number:08}", **rules}
            for number, (name, rules) in enumerate(dict(tenants).items())
        }
        edges = {name: {"keys": []} for name in gateways}
        set_keys(self.path, database=url, tenants=tables, gateways=edges, **settings)
        self.live = LiveDeployment(self.path)
        self.database = Database(url)
        self.live.follow_database(has_cache=False)
        self.stored.follower.has_tried.wait()
        self._polling = threading.Lock()
        self.reload()

    @property
    def stored(self):
        return self.live.current.directory.stored

    def reload(self):
        self.poll()
        assert not self.live.problems

    def poll(self):
        with self._polling:
            for _ in range(2):
                self.live.poll()

    @contextlib.contextmanager
    def editing(self):
        with edit(self.path) as (values, _):
            yield values
        self.reload()

    def run(self, *arguments, **options):
        """The replica follows its config meanwhile, since commands wait for that."""
        has_ended = threading.Event()

        def follow():
            while not has_ended.wait(0.01):
                self.poll()

        (following := threading.Thread(target=follow)).start()
        try:
            return prefixwall(*arguments, "--config", self.path, **options)
        finally:
            has_ended.set()
            following.join()
            self.poll()

    def add(self, name, *flags):
        result = self.run("keys", "add", name, *flags)
        assert result.code == 0, result.err
        return result.out.strip()

    @contextlib.contextmanager
    def changing(self):
        registry = TenantRegistry(self.database, load_config(self.path), "test")
        yield registry
        wait_for(lambda: self.stored.revision >= registry.revision)
        self.reload()

    def holder(self, key):
        return asyncio.run(self.live.current.directory.authenticate(key))

    def principal(self, name, via=None):
        """Without a gateway, the listed tenant of that name, as its own key would give it."""
        directory = self.live.current.directory
        if via is None:
            return directory.listed(name)
        return directory.behind_gateway(directory.staff(Role.GATEWAY, via), name)

    def namespace(self, name, via=None):
        return self.live.current.directory.requester(self.principal(name, via)).namespace

    def configure(self, **values):
        set_keys(self.path, **values)
        self.reload()


@pytest.fixture
def new_site(tmp_path, monkeypatch):
    monkeypatch.setattr("prefixwall.store.follower.POLL_SECONDS", 0.01)
    monkeypatch.setattr("prefixwall.store.presence._LOOK_SECONDS", 0.005)
    monkeypatch.setattr("prefixwall.store.presence.CONFIRM_SECONDS", 20)
    with contextlib.ExitStack() as stack:

        def new(url=f"sqlite:///{tmp_path}/prefixwall.db", **settings):
            site = Site(tmp_path, url, **settings)
            stack.callback(site.database.close)
            stack.callback(site.live.close)
            return site

        yield new


@pytest.fixture
def site(new_site, database_url):
    return new_site(database_url)
