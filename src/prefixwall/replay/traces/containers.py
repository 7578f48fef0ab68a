"""Unpacks compressed files, archives and folders. The first bytes say what a file is."""

import bz2
import codecs
import contextlib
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
from enum import Enum
from pathlib import Path, PurePath
from typing import IO, Any, NamedTuple

from prefixwall.replay.traces.model import Place, RecordError
from prefixwall.suggestions.display.escaping import visible

HEAD_BYTES = 2**20
DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError)

_DEEPEST = 4
_NOT_A_TRACE = re.compile(
    r"\.(?!\.$).*|__MACOSX|_SUCCESS|_(common_)?metadata"
    r"|(?i:README|LICEN[CS]E)(-[A-Z\d.]+|(?i:.*\.(md|txt|rst)))?"
)


class Format(Enum):
    TEXT = "text"
    PARQUET = "Parquet"
    ARROW = "Arrow"
    ARROW_STREAM = "Arrow stream"


class Part(NamedTuple):
    """One file of records."""

    format: Format
    stream: IO[bytes]
    # Its first `HEAD_BYTES`, which `stream` has yet to give.
    head: bytes


def _arrow_codec(name: str) -> Callable[[IO[bytes]], Any]:
    def decompress(stream: IO[bytes]) -> Any:
        import pyarrow as pa

        return pa.CompressedInputStream(stream, name)

    return decompress


_CODECS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY|\x17rE)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _arrow_codec("zstd"),
    rb"\x04\x22\x4d\x18": _arrow_codec("lz4"),
}
_TAR_MARK = slice(257, 262)


class _Metered(io.RawIOBase):
    """Counts what is read. It fills each read, even from a pipe, so a peek sees a whole head."""

    def __init__(self, source: Any, on_read: Callable[[int], object] | None = None) -> None:
        self._source, self._on_read = source, on_read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._source.read(len(buffer))
        buffer[: len(data)] = data
        if self._on_read:
            self._on_read(len(data))
        return len(data)


class _MeteredFile(_Metered):
    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return int(self._source.seek(offset, whence))


def trace_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return sorted(_files_under(path, set()))


def _files_under(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Unlike `rglob`, it follows links, and fails at a folder that it may not read."""
    for entry in sorted(folder.iterdir()):
        if _NOT_A_TRACE.fullmatch(entry.name) or (real := entry.resolve()) in seen:
            continue
        seen.add(real)
        if entry.is_dir():
            yield from _files_under(entry, seen)
        elif entry.is_file():
            yield entry


def parts_of(file: IO[bytes], place: Place, on_read: Callable[[int], object]) -> Iterator[Part]:
    """Each part must be read before the next is asked for. `place` follows along."""
    return _unpack((_MeteredFile if file.seekable() else _Metered)(file, on_read), place, 0)


def _unpack(source: _Metered, place: Place, depth: int) -> Iterator[Part]:
    if depth > _DEEPEST:
        raise RecordError("packed too many times over. Unpack it")
    stream = io.BufferedReader(source, HEAD_BYTES)
    head, name = stream.peek(HEAD_BYTES), place.file
    if codec := next((codec for mark, codec in _CODECS.items() if re.match(mark, head)), None):
        yield from _unpack(_Metered(codec(stream)), place, depth + 1)
    elif (is_zip := head.startswith((b"PK\x03\x04", b"PK\x05\x06"))) or (
        head[_TAR_MARK] == b"ustar" and b"\0" in head[: _TAR_MARK.start]
    ):
        for member, inner in _zip_members(stream) if is_zip else _tar_members(stream):
            place.file = f"{name}, {visible(member)}"
            yield from _unpack(_Metered(inner), place, depth + 1)
            place.file, place.unit, place.number = name, "", 0
    elif head.startswith((b"PAR1", b"ARROW1")):
        with _seekable(stream) as whole:
            yield Part(Format.PARQUET if head.startswith(b"PAR1") else Format.ARROW, whole, head)
    elif head.startswith(b"\xff\xff\xff\xff"):
        yield Part(Format.ARROW_STREAM, stream, head)
    else:
        if head.startswith(codecs.BOM_UTF8):
            stream.read(len(codecs.BOM_UTF8))
        yield Part(Format.TEXT, stream, head)


def _zip_members(stream: IO[bytes]) -> Iterator[tuple[str, IO[bytes]]]:
    with _seekable(stream) as whole, zipfile.ZipFile(whole) as archive:
        if {"[Content_Types].xml", "mimetype"} & set(archive.namelist()):
            raise RecordError("a spreadsheet or another office document. Save it as CSV")
        for member in sorted(archive.infolist(), key=lambda member: member.filename):
            if member.is_dir() or not _may_be_trace(PurePath(member.filename)):
                continue
            try:
                inner = archive.open(member)
            except RuntimeError:
                raise RecordError("encrypted, or packed by a rare method. Unpack it") from None
            with inner:
                yield member.filename, inner


def _tar_members(stream: IO[bytes]) -> Iterator[tuple[str, IO[bytes]]]:
    with tarfile.open(fileobj=stream, mode="r|") as archive:
        for member in archive:
            wanted = member.isfile() and _may_be_trace(PurePath(member.name))
            if wanted and (inner := archive.extractfile(member)):
                yield member.name, inner


def _may_be_trace(path: PurePath) -> bool:
    return not any(map(_NOT_A_TRACE.fullmatch, path.parts))


@contextlib.contextmanager
def _seekable(stream: IO[bytes]) -> Iterator[IO[bytes]]:
    """Zip, Parquet and Arrow files have their index at the end."""
    if stream.seekable():
        yield stream
        return
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        copy.seek(0)
        yield copy
