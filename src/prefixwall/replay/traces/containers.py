"""Unpacks compressed files, archives and folders. The first bytes say what a file is."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import IO, Any, NamedTuple

from prefixwall.replay.traces.model import Place, RecordError
from prefixwall.suggestions.display.escaping import visible

HEAD_BYTES, MAX_LINE_CHARACTERS = 2**20, 16 * 2**20
DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError)
NOT_UTF8 = "not UTF-8 text. Save it as UTF-8"
PARQUET, ARROW, ARROW_STREAM = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"

_ZIP = (b"PK\x03\x04", b"PK\x05\x06")
_DEEPEST = 4
_NOT_A_TRACE = re.compile(
    r"\.(?!\.$).*|__MACOSX|_SUCCESS|_(common_)?metadata"
    r"|(?i:README|LICEN[CS]E)(-[A-Z\d.]+|(?i:.*\.(md|txt|rst)))?"
)
_CODECS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY|\x17rE)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda stream: _by_arrow(stream, "zstd"),
    rb"\x04\x22\x4d\x18": lambda stream: _by_arrow(stream, "lz4"),
}


class Part(NamedTuple):
    """One file of records, and its first `HEAD_BYTES`, which `stream` has yet to give."""

    stream: IO[bytes]
    head: bytes
    is_columnar: bool
    is_small: bool = False

    def lines(self, place: Place) -> Iterator[str]:
        """Bad bytes become lone surrogates, so that they spoil only their own record."""
        text = io.TextIOWrapper(self.stream, "utf-8", "surrogateescape")
        # Each chunk passes through Python code, and the default is only 8 KiB.
        text._CHUNK_SIZE = 2**17  # type: ignore[attr-defined]
        place.unit = "line"
        while line := text.readline(MAX_LINE_CHARACTERS + 1):
            place.number += 1
            if len(line) > MAX_LINE_CHARACTERS:
                raise RecordError("longer than 16 Mi characters. Write one request on each line")
            yield line


class _Source(io.RawIOBase):
    """Fills each read, even from a pipe, so a peek sees a whole head. Only a real file seeks."""

    def __init__(self, inner: Any, on_read: Callable[[int], object] | None = None) -> None:
        self._inner, self._on_read = inner, on_read

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._on_read is not None and self._inner.seekable()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return int(self._inner.seek(offset, whence)) if self.seekable() else 0

    def readinto(self, buffer: Any) -> int:
        count = int(self._inner.readinto(buffer))
        if self._on_read:
            self._on_read(count)
        return count


def trace_files(path: Path, seen: set[Path] | None = None) -> Iterator[Path]:
    """Unlike `rglob`, it follows links, and fails at a folder that it may not read."""
    if not path.is_dir():
        yield path
        return
    seen = seen or {path.resolve()}
    for entry in sorted(path.iterdir()):
        is_wanted = _may_be_trace(entry.name) and (entry.is_dir() or entry.is_file())
        if is_wanted and (real := entry.resolve()) not in seen:
            seen.add(real)
            yield from trace_files(entry, seen)


def parts_of(path: Path, place: Place, on_progress: Callable[[int, int], object]) -> Iterator[Part]:
    """Each part must be read before the next is asked for. `place` follows along."""
    files = list(trace_files(path))
    done, total = 0, sum(file.stat().st_size for file in files)

    def on_read(count: int) -> None:
        nonlocal done
        done += count
        on_progress(min(done, total or done), total)

    for file in files:
        with file.open("rb") as stream:
            yield from _unpack(_Source(stream, on_read), str(file), place, 0)


def _unpack(source: Any, name: str, place: Place, depth: int) -> Iterator[Part]:
    place.file, place.unit, place.number = visible(name), "", 0
    if depth > _DEEPEST:
        raise RecordError("packed too many times over. Unpack it")
    stream = io.BufferedReader(source, HEAD_BYTES)
    head = stream.peek(HEAD_BYTES)
    is_tar = head[257:262] == b"ustar" and b"\0" in head[:257]
    if codec := next((codec for mark, codec in _CODECS.items() if re.match(mark, head)), None):
        yield from _unpack(_Source(codec(stream)), name, place, depth + 1)
    elif head.startswith((*_ZIP, PARQUET, ARROW)) and not stream.seekable():
        # These have their index at the end.
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(stream, copy)
            copy.seek(0)
            yield from _unpack(copy, name, place, depth)
    elif is_tar or head.startswith(_ZIP):
        for member, inner in _tar_members(stream) if is_tar else _zip_members(stream):
            yield from _unpack(_Source(inner), f"{name}, {member}", place, depth + 1)
            place.file, place.unit = visible(name), ""
    elif head.startswith((PARQUET, ARROW, ARROW_STREAM)):
        yield Part(stream, head, is_columnar=True)
    elif b"\0" in head[:16]:
        raise RecordError(
            "not UTF-8 text, nor Parquet, Arrow, zip, tar, gzip, bzip2, xz, zstd or lz4. If it is "
            "text, save it as UTF-8"
        )
    else:
        text = head.removeprefix(codecs.BOM_UTF8)
        stream.read(len(head) - len(text))
        yield Part(stream, text, is_columnar=False, is_small=len(head) < HEAD_BYTES)


def _by_arrow(stream: IO[bytes], codec: str) -> Any:
    import pyarrow as pa

    return pa.CompressedInputStream(stream, codec)


def _zip_members(stream: IO[bytes]) -> Iterator[tuple[str, IO[bytes]]]:
    with zipfile.ZipFile(stream) as archive:
        if {"[Content_Types].xml", "mimetype"} & set(archive.namelist()):
            raise RecordError("a spreadsheet or another office document. Save it as CSV")
        for member in sorted(archive.infolist(), key=lambda member: member.filename):
            if not member.is_dir() and _may_be_trace(member.filename):
                try:
                    yield member.filename, archive.open(member)
                except RuntimeError:
                    raise RecordError("encrypted, or packed by a rare method. Unpack it") from None


def _tar_members(stream: IO[bytes]) -> Iterator[tuple[str, IO[bytes] | None]]:
    with tarfile.open(fileobj=stream, mode="r|") as archive:
        for member in archive:
            if member.isfile() and _may_be_trace(member.name):
                yield member.name, archive.extractfile(member)


def _may_be_trace(path: str) -> bool:
    return not any(map(_NOT_A_TRACE.fullmatch, PurePath(path).parts))
