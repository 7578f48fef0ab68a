"""Streams the rows of a CSV file."""

import bisect
import csv
import itertools
from collections.abc import Callable, Iterator

from prefixwall.replay.traces.containers import MAX_LINE_CHARACTERS, NOT_UTF8
from prefixwall.replay.traces.model import Record, RecordError

_SEPARATORS = ",;\t|"
_LINES_ABOVE_HEADER, _CELLS_OF_A_TITLE = 20, 2

_IsHeader = Callable[[list[str]], bool]


def csv_records(lines: Iterator[str], is_header: _IsHeader) -> Iterator[Record | RecordError]:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    separator, columns, padded = _find_header(lines, is_header)
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=padded, strict=True)
    # A row may leave out its last cells, if the others would do for a header.
    needed = bisect.bisect(range(len(columns)), False, key=lambda n: is_header(columns[:n]))
    blank = dict.fromkeys(columns, "")
    while True:
        start = rows.line_num
        try:
            cells = next(rows)
            "".join(cells).encode()
        except StopIteration:
            return
        except UnicodeError:
            yield RecordError(NOT_UTF8)
        except csv.Error:
            # A stray quote swallows the rows after it, so each line may have been a record.
            for _ in range(start, rows.line_num):
                yield RecordError("broken CSV. Check the quotes of the row that ends here")
        else:
            if not any(map(str.strip, cells)) or _repeats(cells, columns):
                continue
            if any(map(str.strip, cells[len(columns) :])) or len(cells) < needed:
                yield RecordError(
                    f"too many or too few cells for {len(columns)} columns. Give each row every "
                    f"column, and put prompts that hold {separator!r} in double quotes"
                )
            else:
                yield blank | dict(zip(columns, cells, strict=False))


def _find_header(lines: Iterator[str], is_header: _IsHeader) -> tuple[str, list[str], bool]:
    """The separator, the column names, and whether a space follows each separator.

    The names decide, since sniffers mistake the commas in prompts for separators.
    """
    widths: set[int] = set()
    for line in itertools.islice(lines, _LINES_ABOVE_HEADER):
        splits = [(mark, _split(line, mark)) for mark in _SEPARATORS]
        separator, columns = max(splits, key=lambda split: len(split[1]))
        # Under a header that we do not know, a row such as "acme,user,text" is still a row.
        if len(columns) not in widths and is_header(columns):
            return separator, columns, f"{separator} " in line
        if len(columns) > _CELLS_OF_A_TITLE and all(columns[1:]):
            widths.add(len(columns))
    raise RecordError(
        "no CSV header up to here, and JSON must start with { or [. A CSV trace needs a tenant "
        "column (tenant, team_id, user_id or kin; name another with --tenant-field, or give "
        "--infer-sessions) and a prompt column (prompt, messages, text or kin; name another with "
        "--prompt-field). Check the spelling of any that you named"
    )


def _split(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line.strip("\n")], delimiter=separator, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _repeats(cells: list[str], columns: list[str]) -> bool:
    """Files that were joined repeat the header."""
    pairs = itertools.zip_longest(cells, columns, fillvalue="")
    return all(cell.strip("\ufeff ").casefold() == column.casefold() for cell, column in pairs)
