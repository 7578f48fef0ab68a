"""Follows the config file while a process runs, and decides when a change can be believed."""

import contextlib
import hashlib
import logging
import math
import re
import time
import tomllib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from prefixwall.config.database import check_database_url, database_url
from prefixwall.config.keys import Role
from prefixwall.config.publications import Publication, read_publication
from prefixwall.config.reading import is_open_for_writing, parse_config, read_config_text
from prefixwall.config.schema import Config
from prefixwall.config.secret import load_secret
from prefixwall.errors import PrefixWallError

# How long a file that may be half written must stay unchanged before it is believed. Half of a
# config can be valid TOML, and say less.
CUT_SHORT_SECONDS = 5
OPEN_FILE_SECONDS = 30
_RETRY_SECONDS = 5
READ_AT_START_UP = ("secret_file", "trusted_connectors")
_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
_TABLE_HEADER = re.compile(r"^[ \t]*\[", re.MULTILINE)

logger = logging.getLogger("prefixwall")


@dataclass(frozen=True)
class ConfigVersion:
    """One version of the config file, with the other files that it names."""

    path: Path
    # Of the file's text. The status route shows it.
    sha256: str
    config: Config
    publications: tuple[Publication, ...]
    # For each file under `publish` that is missing from `publications`, the reason.
    unreadable: tuple[str, ...]

    def require_whole(self) -> "ConfigVersion":
        """At start-up, any fault is a reason not to start."""
        if self.unreadable:
            raise PrefixWallError("\n".join(self.unreadable))
        return self


def text_sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def read_version(path: Path, text: str) -> ConfigVersion:
    """A publication that cannot be read is left out, so that it cannot delay a revocation."""
    config = parse_config(text, path)
    publications, unreadable = [], []
    for file in config.publish:
        try:
            publications.append(read_publication(path.parent / file))
        except PrefixWallError as error:
            unreadable.append(f"{path}: publish: {error}")
    return ConfigVersion(path, text_sha256(text), config, tuple(publications), tuple(unreadable))


def check_for_start(path: Path) -> Config:
    """Raises what a server would, so that a fault shows before the model has loaded."""
    config = read_version(path, read_config_text(path)).require_whole().config
    load_secret(path, path.parent / config.secret_file)
    database_url(config.database, path)
    return config


class _FileState(NamedTuple):
    inode: int
    size: int
    # The ctime. Unlike the mtime it also changes with permissions, and cannot be set back.
    changed_ns: int


class ConfigWatcher:
    """`current` is the last good version of the file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._state = self._state_of_files(())
        self._text = read_config_text(path)
        self.current = read_version(path, self._text).require_whole()
        # What keeps the file from being in force as it is written.
        self.problems: tuple[str, ...] = ()
        self._at_start = self.current.config
        self._inode = self._state[0] and self._state[0].inode
        # A file that looks open even now is on a file system that says so of every file.
        self._can_see_writers = not is_open_for_writing(path)
        self._unchanged_since = self._next_read = 0.0

    def poll(self) -> None:
        """Call a few times a second. A change is read once two calls have seen the same config."""
        state = self._state_of_files(self.current.config.publish)
        now = time.monotonic()
        before, self._state = self._state, state
        if state != before:
            self._next_read = now
        if state[0] != before[0]:
            self._unchanged_since = now
        elif now >= self._next_read:
            try:
                if not self._reload(now - self._unchanged_since):
                    return
            except Exception as error:
                cause = error if isinstance(error, PrefixWallError) else type(error).__name__
                self._report(f"The last good config stays in force. {cause}")
            # A read can fail for a passing reason, such as too many open files.
            self._next_read = time.monotonic() + (_RETRY_SECONDS if self.problems else math.inf)

    def _reload(self, quiet_seconds: float) -> bool:
        """False if the file may be half written, and should be looked at again."""
        if (file := self._state[0]) is None:
            self._inode = None
            raise PrefixWallError(f"{self.path}: the file is gone. Restore it from a copy.")
        text = read_config_text(self.path)
        if text != self._text and quiet_seconds < self._patience(file, text):
            if quiet_seconds >= CUT_SHORT_SECONDS:
                self._report(f"{self.path}: not applied yet, as a program has it open for writing.")
            return False
        if _state(self.path) != file:
            return False
        try:
            loaded = read_version(self.path, text)
        except PrefixWallError:
            self.current = _with_revocations(self.current, text)
            raise
        if text != self._text and not tomllib.loads(text):
            raise PrefixWallError(f"{self.path}: the file has no settings. Restore it from a copy.")
        old = self.current
        if replace(loaded, unreadable=old.unreadable) != old:
            self.current = loaded
        self._text, self._inode = text, file.inode
        needs_restart = [
            f"{self.path}: {key}: the new value takes a restart."
            for key in READ_AT_START_UP
            if getattr(loaded.config, key) != getattr(self._at_start, key)
        ]
        self._report(
            *(f"{each} It is not published." for each in loaded.unreadable), *needs_restart
        )
        return True

    def _patience(self, file: _FileState, text: str) -> float:
        if self._can_see_writers and is_open_for_writing(self.path):
            return OPEN_FILE_SECONDS
        # A file that was renamed into place is whole.
        written_in_place = self._inode in (None, file.inode)
        return CUT_SHORT_SECONDS if written_in_place and _may_be_cut_short(self._text, text) else 0

    def _report(self, *problems: str) -> None:
        for problem in problems:
            if problem not in self.problems:
                logger.error("%s", problem)
        self.problems = problems

    def _state_of_files(self, published: tuple[Path, ...]) -> list[_FileState | None]:
        return [_state(file) for file in (self.path, *(self.path.parent / p for p in published))]


def _with_revocations(good: ConfigVersion, text: str) -> ConfigVersion:
    """From a file that is TOML but not a config of this release, takes what revocations need.

    That is which keys are gone, and which database has the later ones.
    """
    try:
        values = tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        return good
    if values.keys().isdisjoint(Config.model_fields):
        # Some other file has been saved in its place.
        return good
    left, config = set(_DIGEST.findall(repr(values).lower())), good.config
    changed: dict[str, Any] = {role.table: {} for role in Role}
    for role, name, holder in config.holders():
        kept = tuple(key for key in holder.keys if key in left)
        changed[role.table][name] = holder.model_copy(update={"keys": kept})
    if isinstance(database := values.get("database"), str):
        with contextlib.suppress(ValueError):
            changed["database"] = check_database_url(database)
    salvaged = config.model_copy(update=changed)
    return good if salvaged == config else replace(good, config=salvaged)


def _may_be_cut_short(before: str, after: str) -> bool:
    """Files are written from the top, so one that is cut short lacks what used to come last."""
    last_header = max((match.start() for match in _TABLE_HEADER.finditer(before)), default=0)
    with contextlib.suppress(tomllib.TOMLDecodeError):
        last: Any = tomllib.loads(before[last_header:])
        values: Any = tomllib.loads(after)
        while isinstance(last, dict) and last:
            key, last = last.popitem()
            if not isinstance(values, dict) or key not in values:
                return True
            values = values[key]
    return False


def _state(file: Path) -> _FileState | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return _FileState(status.st_ino, status.st_size, status.st_ctime_ns)
