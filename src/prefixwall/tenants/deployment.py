"""A version of the config together with the directory that is built from it."""

import threading
from dataclasses import dataclass
from pathlib import Path

from prefixwall.config.database import database_url
from prefixwall.config.publications import Publication
from prefixwall.config.reloading import ConfigVersion, ConfigWatcher
from prefixwall.config.schema import Config
from prefixwall.config.secret import load_secret
from prefixwall.logs import log_error
from prefixwall.store.follower import DatabaseFollower
from prefixwall.store.forgets import Orders
from prefixwall.tenants.authenticators.key_sets import KeySets
from prefixwall.tenants.directory import Directory
from prefixwall.tenants.stored.copy import TenantCopy

_FIRST_READ_SECONDS = 0.5


@dataclass(frozen=True)
class Deployment:
    version: ConfigVersion
    directory: Directory

    @property
    def path(self) -> Path:
        return self.version.path

    @property
    def config(self) -> Config:
        return self.version.config

    @property
    def publications(self) -> tuple[Publication, ...]:
        return self.version.publications


class LiveDeployment:
    """`current` follows the config file. The secret is read once, so a new one takes a restart."""

    def __init__(self, path: Path) -> None:
        self._watcher = ConfigWatcher(path)
        config = self._watcher.current.config
        self._secret = load_secret(path, path.parent / config.secret_file)
        # A faulty PREFIXWALL_DATABASE is a reason not to start, like a faulty config.
        database_url(config.database, path)
        self._stored: TenantCopy | None = None
        self.orders = Orders()
        # Set once this process serves requests.
        self._has_cache: bool | None = None
        self.current = self._build()
        self._failure: tuple[str, ...] = ()

    @property
    def problems(self) -> tuple[str, ...]:
        of_database = self._stored.follower.problems if self._stored else ()
        return (
            *self._watcher.problems,
            *self._failure,
            *of_database,
            *self.current.directory.key_sets.problems,
        )

    def follow_database(self, has_cache: bool) -> None:
        """Adds the database's tenants, and makes this process one that commands wait for."""
        self._has_cache = has_cache
        if database_url(self.current.config.database, self.current.path):
            self._put_in_force(self._build(self.current.directory.key_sets))

    def close(self) -> None:
        self._has_cache = None
        if self._stored:
            self._stored.follower.stop()

    def poll(self) -> None:
        """Call a few times a second, and not on the event loop: a large config takes a while."""
        self._watcher.poll()
        try:
            is_superseded = self._stored and self._stored.follower.is_superseded
            if self._watcher.current is not self.current.version or is_superseded:
                self._put_in_force(self._build(self.current.directory.key_sets))
            self._failure = ()
        except Exception as error:
            # The next call tries again.
            log_error(error)
            self._failure = (f"The last good config stays in force. {type(error).__name__}",)
        self.current.directory.key_sets.poll()

    def _build(self, known_keys: KeySets | None = None) -> Deployment:
        version = self._watcher.current
        before, stored = self._stored, self._copy_for(version)
        self._stored = stored
        if before and before is not stored:
            # Leaving waits for the old database, which may be the reason for the change.
            threading.Thread(target=before.follower.stop, daemon=True).start()
        key_sets = KeySets(version.config, version.path.parent, known_keys)
        return Deployment(version, Directory(version.config, self._secret, key_sets, stored))

    def _put_in_force(self, deployment: Deployment) -> None:
        self.current = deployment
        if self._stored:
            self._stored.in_file, follower = deployment.config.tenants, self._stored.follower
            follower.outage_seconds = limit = deployment.config.max_database_outage
            follower.report(outage_seconds=limit, config_sha256=deployment.version.sha256)

    def _copy_for(self, version: ConfigVersion) -> TenantCopy | None:
        url = database_url(version.config.database, version.path)
        if url is None or self._has_cache is None:
            return None
        before = self._stored.follower if self._stored else None
        if before and before.url == url and not before.is_superseded:
            return self._stored
        stored = TenantCopy(DatabaseFollower(url, self._secret.derive, self._has_cache))
        stored.in_file = version.config.tenants
        if before and not before.is_superseded:
            stored.follower.inherit(before)
        self.orders.follow(stored.follower)
        stored.follower.start()
        # An edit that also revokes a key must not wait long for a database that is down.
        stored.follower.has_tried.wait(_FIRST_READ_SECONDS)
        return stored
