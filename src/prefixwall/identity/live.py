"""The config in force, which follows its file while the server runs."""

import asyncio
import hashlib
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from prefixwall.errors import PrefixWallError
from prefixwall.identity.config import Config
from prefixwall.identity.config_file import parse_config, read_config_text
from prefixwall.identity.directory import Directory
from prefixwall.identity.publications import Publication, read_publication
from prefixwall.identity.secret import Secret, load_secret

POLL_SECONDS = 0.2
_RETRY_SECONDS = 5

logger = logging.getLogger("prefixwall")


@dataclass(frozen=True)
class Deployment:
    """One version of the config, with all that it refers to."""

    path: Path
    version: str
    directory: Directory
    publications: tuple[Publication, ...]

    @property
    def config(self) -> Config:
        return self.directory.config


Apply = Callable[[Deployment, Deployment], Awaitable[None]]


def config_version(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def load_deployment(path: Path, secret: Secret | None = None) -> Deployment:
    text = read_config_text(path)
    config = parse_config(text, path)
    secret = secret or load_secret(path, path.parent / config.secret_file)
    try:
        publications = tuple(read_publication(path.parent / file) for file in config.publish)
    except PrefixWallError as error:
        raise PrefixWallError(f"{path}: publish: {error}") from None
    return Deployment(path, config_version(text), Directory(config, secret), publications)


class LiveConfig:
    """The secret is read once: a new one takes a restart."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.current = load_deployment(path)
        self.broken = False
        self._seen: object = None

    async def follow(self, apply: Apply) -> None:
        """Runs until cancelled. `apply(old, new)` is called once `new` is in force."""
        # Apart, so that a revocation never waits for a busy engine to take an earlier change.
        await asyncio.gather(self._watch(), self._keep_applied(apply))

    async def _watch(self) -> None:
        state = None
        while True:
            await asyncio.sleep(POLL_SECONDS)
            # Half of a file can be valid and say less, so wait until it has stopped changing.
            before, state = state, await asyncio.to_thread(self._state_of_files)
            if state == before != self._seen:
                await asyncio.to_thread(self.refresh)

    async def _keep_applied(self, apply: Apply) -> None:
        applied = self.current
        while True:
            await asyncio.sleep(POLL_SECONDS)
            if (latest := self.current) is not applied:
                try:
                    await apply(applied, latest)
                    applied = latest
                except Exception as error:
                    logger.error("Could not apply the new config (%r); trying again.", error)
                    await asyncio.sleep(_RETRY_SECONDS)

    def refresh(self) -> None:
        if (state := self._state_of_files()) == self._seen:
            return
        self._seen = state
        try:
            loaded = load_deployment(self.path, self.current.directory.secret)
            if loaded.version == config_version(""):
                raise PrefixWallError(f"{self.path}: the file is empty. Write it again.")
        except Exception as error:
            cause = error if isinstance(error, PrefixWallError) else type(error).__name__
            logger.error("The last good config stays in force. %s", cause)
            self.broken = True
            return
        self.broken = False
        old = self.current
        if (loaded.version, loaded.publications) != (old.version, old.publications):
            self.current = loaded

    def _state_of_files(self) -> object:
        folder = self.path.parent
        # The folder itself changes when a file that a broken config lacks is created.
        files = [self.path, *(folder / file for file in self.current.config.publish)]
        return [_state(file) for file in ([*files, folder] if self.broken else files)]


def _state(file: Path) -> tuple[int, int, int] | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
