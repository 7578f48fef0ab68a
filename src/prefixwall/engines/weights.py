"""Names an adapter's weights, so that new ones under an old name and path hit no old block."""

import asyncio
import contextlib
import hashlib
import os
import secrets
from pathlib import Path


class Weights:
    """One load of an adapter from `path`.

    For a load at start-up the version is a digest of the files, so that replicas and restarts can
    share a cache tier. Any other version holds for this process alone.
    """

    def __init__(self, path: str, is_at_start_up: bool) -> None:
        self._folder, self._is_at_start_up = _folder_of(path), is_at_start_up
        self._files = _files(self._folder)
        self._version: asyncio.Future[str] | None = None

    @property
    def is_overwritten(self) -> bool:
        return _files(self._folder) not in (self._files, [])

    async def version(self) -> str:
        self._version = self._version or asyncio.create_task(asyncio.to_thread(self._find_version))
        return await asyncio.shield(self._version)

    def _find_version(self) -> str:
        if self._is_at_start_up and self._files:
            with contextlib.suppress(OSError):
                whole = hashlib.sha256()
                for path, *_ in self._files:
                    with Path(path).open("rb") as file:
                        whole.update(hashlib.file_digest(file, "sha256").digest())
                if _files(self._folder) == self._files:
                    return whole.hexdigest()
        return secrets.token_hex(16)


def _folder_of(path: str) -> str:
    """A path may name a repository on the model hub, which the engine has downloaded."""
    from huggingface_hub import snapshot_download

    with contextlib.suppress(OSError, ValueError):
        return path if Path(path).is_dir() else snapshot_download(path, local_files_only=True)
    return path


def _files(folder: str) -> list[tuple[str, int, int]]:
    """The path, inode and time of last change of each."""
    try:
        with os.scandir(folder) as found:
            own = [each for each in found if each.name.startswith("adapter_")]
            return sorted((each.path, each.stat().st_ino, each.stat().st_ctime_ns) for each in own)
    except OSError:
        return []
