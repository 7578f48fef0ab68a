import bz2
import gzip
import io
import json
import lzma
import os
import tarfile
import threading
import zipfile
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prefixwall.errors import PrefixWallError
from prefixwall.replay.traces.containers import HEAD_BYTES
from prefixwall.replay.traces.reader import Reading, read_trace

RECORDS = [
    {"tenant": tenant, "timestamp": 1000 * n, "hash_ids": [2**64 - 1, 2**63, n]}
    for n, tenant in enumerate("abca")
]
TABLE = pa.Table.from_pylist(
    RECORDS,
    pa.schema({"tenant": pa.string(), "timestamp": pa.int64(), "hash_ids": pa.list_(pa.uint64())}),
)


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def zipped(members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def tarred(content):
    file, member = io.BytesIO(), tarfile.TarInfo("./logs/day.jsonl")
    member.size = len(content)
    with tarfile.open(fileobj=file, mode="w:gz") as archive:
        archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def parquet(table):
    file = io.BytesIO()
    pq.write_table(table, file, row_group_size=3)
    return file.getvalue()


def arrow(new_writer):
    file = io.BytesIO()
    with new_writer(file, TABLE.schema) as writer:
        writer.write(TABLE)
    return file.getvalue()


LINES = lines(RECORDS)
PADDING = {"note": "x" * (HEAD_BYTES // 3)}
LARGE = {"meta": {"page": 1}, "entries": [record | PADDING for record in RECORDS]}
PACKED = {
    "gzip": gzip.compress(LINES),
    "bzip2": bz2.compress(LINES),
    "xz": lzma.compress(LINES),
    "zstd": pa.compress(LINES, "zstd", asbytes=True),
    "lz4": pa.compress(LINES, "lz4", asbytes=True),
    "zip": zipped(
        {
            "2.jsonl.gz": gzip.compress(lines(RECORDS[2:])),
            "1.json": json.dumps(RECORDS[:2]),
            "__MACOSX/._1.json": b"\0",
            "README.md": "Our logs",
        }
    ),
    "tar": tarred(LINES),
    "parquet": parquet(TABLE),
    "zipped parquet": zipped({"part-0": parquet(TABLE)}),
    "arrow": arrow(pa.ipc.new_file),
    "arrow stream": arrow(pa.ipc.new_stream),
}
PLAIN = {
    "array": json.dumps(RECORDS),
    "array on each line": lines([RECORDS[:2], RECORDS[2:]]),
    "indented objects": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "indented wrapper": json.dumps({"object": "list", "data": RECORDS}, indent=2),
    "nested wrapper": json.dumps({"hits": {"hits": [{"_source": one} for one in RECORDS]}}),
    "pages": lines({"data": page} for page in (RECORDS[:1], [], RECORDS[1:])),
    "large wrapper": json.dumps(LARGE),
    "large indented wrapper": json.dumps(LARGE, indent=1),
    "csv": "tenant,timestamp,hash_ids\n"
    + "".join('{},{},"{}"\n'.format(*r.values()) for r in RECORDS),
}


@pytest.mark.parametrize("form", PACKED | PLAIN)
def test_every_container_gives_the_same_requests(read, form):
    expected = read(LINES)

    assert read((PACKED | PLAIN)[form]) == expected
    assert (expected.tenants, expected.seconds) == (list("abca"), [0, 1, 2, 3])


@pytest.mark.parametrize("form", ["gzip", "zstd", "zip", "parquet"])
def test_a_pipe_that_gives_one_byte_first(read, tmp_path, form):
    os.mkfifo(pipe := tmp_path / "pipe")

    def write():
        with pipe.open("wb", buffering=0) as file:
            file.write(PACKED[form][:1])
            file.write(PACKED[form][1:])

    threading.Thread(target=write, daemon=True).start()

    assert read(pipe) == read(LINES)


def test_a_folder_is_read_in_order_of_names_and_progress_reaches_its_size(read, tmp_path):
    (folder := tmp_path / "logs").mkdir()
    (folder / "b").write_bytes(lines(RECORDS[1:]))
    (folder / "a").write_bytes(lines(RECORDS[:1]))
    (folder / ".DS_Store").write_bytes(b"\0")
    progress = []

    requests = list(read_trace(folder, Reading(""), lambda *step: progress.append(step)))

    assert requests == read(LINES)
    assert progress[-1] == (len(LINES), len(LINES))


def test_a_large_wrapper_is_not_read_whole_before_its_first_request(tmp_path):
    (trace := tmp_path / "trace").write_text(json.dumps({"data": LARGE["entries"] * 3}))
    progress = []

    next(read_trace(trace, Reading(""), lambda done, _: progress.append(done)))

    assert progress[-1] < trace.stat().st_size / 2


@pytest.mark.parametrize("form", PACKED)
def test_a_container_that_is_cut_short_is_refused(read, form):
    with pytest.raises(PrefixWallError, match="cut short"):
        read(PACKED[form][:-30])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (zipped({"day.jsonl": LINES + b'{"secret\n' * 4}), "day.jsonl, line 5: not valid JSON"),
        (json.dumps(RECORDS)[:-1] + ', {"secret', "item 5: not valid JSON"),
        (json.dumps({"data": [{"prompt": "secret"}]}), "item 1 of its list: no tenant"),
        (parquet(pa.table({"user": ["a", None], "prompt": [[1], [2]]})), "row 2: no tenant"),
        (parquet(pa.table({"user": pa.array([b"secret\xff"]).view(pa.string())})), "damaged"),
        (zipped({"[Content_Types].xml": ""}), "Save it as CSV"),
        (b"SQLite format 3\0secret", "nor Parquet"),
        ("user,prompt,prompt\na,secret,b", 'two columns are called "prompt"'),
    ],
    ids=range(8),
)
def test_an_error_says_where_and_quotes_nothing(read, content, message):
    with pytest.raises(PrefixWallError, match=message) as error:
        read(content)

    assert "secret" not in str(error.value)


def test_parquet_types_become_what_json_would_hold(read):
    moment = datetime(2026, 3, 1, tzinfo=UTC).timestamp()
    table = pa.table(
        {
            "metadata": pa.array([[("team_id", "t")]], pa.map_(pa.string(), pa.string())),
            "startTime": pa.array([int(moment) * 10**9 + 1], pa.timestamp("ns", "Asia/Tokyo")),
            "hash_ids": [[1]],
        }
    )

    result = read(parquet(table))

    assert (result.tenants, result.seconds) == (["t"], [moment])


def test_a_hash_id_has_the_same_bytes_in_any_company_and_no_other_has_them(read):
    ids = [0, 1, "1", -1, 2**64 - 1, -(2**63), 2**63, 2**64, -(2**70), "\ud800"]

    *alone, together = read([{"tenant": "a", "hash_ids": one} for one in [*zip(ids), ids]]).prompts

    assert b"".join(prompt.content for prompt in alone) == together.content
    assert len({prompt.content for prompt in alone}) == len(ids)


def test_hash_ids_saved_as_floats_count_only_while_they_are_exact(read):
    assert read([{"user": "a", "hash_ids": [7.0]}]) == read([{"user": "a", "hash_ids": [7]}])
    with pytest.raises(PrefixWallError, match="whole numbers"):
        read([{"user": "a", "hash_ids": [2.0**63]}])


def test_the_notes_name_the_list_that_was_streamed(read):
    assert 'only the list "entries"' in read(PLAIN["large wrapper"]).notes


@pytest.mark.parametrize(
    "fields", [{"tools": [{"name": "t", "params": {}}]}, {"prompt": [1], "files": [{"data": 1}]}]
)
def test_a_list_inside_one_large_request_is_no_list_of_records(read, fields):
    body = fields | {"padding": "x" * HEAD_BYTES, "prompt": [1]}

    assert read([{"body": body, "tenant": tenant} for tenant in "ab"]).tenants == ["a", "b"]
