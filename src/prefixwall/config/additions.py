"""Keys that are to be added, and reading those that customers have already.

A key can end up in any column, so a refusal gives the line and quotes no name or key.
"""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

from prefixwall.config.keys import PASS_PREFIX, digest
from prefixwall.config.reading import validate_values
from prefixwall.config.schema import NAME_PATTERN, NAME_RULE, Tenant
from prefixwall.errors import PrefixWallError

# Digests are fast and unsalted, so whoever reads them could find a shorter key by trying them all.
MIN_KEY_CHARACTERS = 20
# Proxies refuse headers of twice this.
MAX_KEY_CHARACTERS = 4096
MAX_INPUT_BYTES = 16 * 2**20
MAX_LINES = 100_000
_LONGEST_HEADER = 4096
_MOST_PROBLEMS_SHOWN = 10

_COLUMNS = ("name", "key", "sharing", "scope", "group", "gateways", "adapters")
_LIST_COLUMNS = ("gateways", "adapters")
_OTHER_HEADINGS = {"tenant": "name", "apikey": "key", "gateway": "gateways", "adapter": "adapters"}
# What exports and people write for an empty value.
_NO_VALUE = ("none", "null", "nil", "na", "nan", "no", "false", "undefined")

# A line of the input, or 0 if there is only one key, and what is wrong there.
Problem = tuple[int, str]


class Addition(NamedTuple):
    name: str
    digest: str
    # Keys of the tenant's table.
    rules: dict[str, Any]
    line: int = 0


def refuse(problems: Iterable[Problem]) -> None:
    """Raises if there are any."""
    found = [f"Line {line}: {why}" if line else why for line, why in sorted(problems)]
    if len(found) > _MOST_PROBLEMS_SHOWN:
        found[_MOST_PROBLEMS_SHOWN:] = [f"And {len(found) - _MOST_PROBLEMS_SHOWN:,} more."]
    if found:
        raise PrefixWallError("\n".join(["No key was added.", *found]))


def rule_conflicts(
    additions: Iterable[Addition], listed: Mapping[str, Tenant]
) -> Iterator[Problem]:
    """A list never changes a tenant's rules, or an old one could undo a later tightening."""
    for each in additions:
        rules = listed[each.name].model_dump(mode="json") if each.name in listed else each.rules
        if rule := _differing_rule(each.rules, rules):
            remedy = "Leave that out, or change it with `prefixwall tenants set`."
            yield each.line, f"The tenant exists, and differs in {rule}. {remedy}"


def read_text(stream: BinaryIO) -> str:
    if len(raw := stream.read(MAX_INPUT_BYTES + 1)) > MAX_INPUT_BYTES:
        raise PrefixWallError("The input is over 16 MiB. Add the keys in several parts.")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise PrefixWallError("The input is not UTF-8 text. Save it as UTF-8.") from None


def checked_digest(key: str) -> str:
    if not re.fullmatch(r"[!-~]*", key) or re.search(r"""[",;']""", key):
        fault = "has a space, line break, quote, comma or semicolon, or is not ASCII"
    elif key.startswith("sha256:") or re.search(r"\.{3}|\*{3}", key):
        fault = "is a digest or is masked. Give it as clients send it"
    elif key.startswith(PASS_PREFIX):
        fault = "begins as a gateway's passes do, so it would never be accepted"
    elif not key:
        fault = "is missing"
    elif len(key) < MIN_KEY_CHARACTERS:
        fault = f"has under {MIN_KEY_CHARACTERS} characters, so its digest would give it away"
    elif len(key) > MAX_KEY_CHARACTERS:
        fault = f"has over {MAX_KEY_CHARACTERS:,} characters"
    else:
        return digest(key)
    raise PrefixWallError(f"The key {fault}.")


def check_group(rules: Mapping[str, Any]) -> None:
    """All tenants whose group is "NULL" would have one cache."""
    if (group := rules.get("group", "")).lower() in _NO_VALUE:
        raise PrefixWallError(
            f'"{group}" would name a group, whose tenants have one cache. For no group, leave it '
            "out, or use `prefixwall tenants set --clear group`."
        )


def read_list(text: str, default_rules: dict[str, Any]) -> list[Addition]:
    """CSV with a header. A name may have several lines, and then has the rules of all of them."""
    additions, problems = [], []
    rules_by_name: dict[str, dict[str, Any]] = {}
    for line, cells in _rows(text):
        try:
            name, key_digest, rules = _checked_row(cells)
        except PrefixWallError as error:
            problems.append((line, str(error)))
            continue
        so_far = rules_by_name.setdefault(name, {})
        if rule := _differing_rule(rules, rules | so_far):
            problems.append((line, f"An earlier line has this name, and differs in {rule}."))
        so_far |= rules
        additions.append(Addition(name, key_digest, {}, line))
    refuse(problems)
    if not additions:
        raise PrefixWallError("The input has a header, and no keys.")
    return [each._replace(rules=default_rules | rules_by_name[each.name]) for each in additions]


def _differing_rule(rules: Mapping[str, Any], others: Mapping[str, Any]) -> str | None:
    return next((rule for rule, value in rules.items() if others[rule] != value), None)


def _checked_row(cells: dict[str, str]) -> tuple[str, str, dict[str, Any]]:
    if "" in cells:
        raise PrefixWallError("A value stands under no heading.")
    if not NAME_PATTERN.fullmatch(name := cells.pop("name", "")):
        raise PrefixWallError(f"The name is not valid. Use {NAME_RULE}.")
    key_digest = checked_digest(cells.pop("key", ""))
    rules: dict[str, Any] = {}
    for rule, cell in cells.items():
        value = re.findall(r"[^\s,;]+", cell) if rule in _LIST_COLUMNS else cell
        checked = validate_values({"tenants": {"NAME": {rule: value}}}).tenants["NAME"]
        rules |= checked.model_dump(mode="json", include={rule})
    check_group(rules)
    return name, key_digest, rules


def _rows(text: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's line, and its filled cells by column."""
    lines = list(itertools.islice(io.StringIO(text, newline=None), MAX_LINES + 1))
    if len(lines) > MAX_LINES:
        raise PrefixWallError(
            f"The input has over {MAX_LINES:,} lines. Add the keys in several parts."
        )
    header_line, separator, columns = _header(lines)
    for number, line in enumerate(lines, 1):
        row = _cells(line, separator)
        headed = zip(itertools.chain(columns, itertools.repeat("")), row or (), strict=False)
        cells = {column: cell for column, cell in headed if cell}
        if number < header_line and _is_like_a_key(cells.get("key", "")):
            refuse([(number, "A key stands above the header. Move the header to the top.")])
        elif number > header_line and row is None:
            refuse([(number, "Not valid CSV. Is a quote left open? A row must be one line.")])
        elif number > header_line and cells:
            yield number, cells


def _cells(line: str, separator: str) -> list[str] | None:
    """A row is one line, or an open quote would take the next keys for part of a rule."""
    ended = line.removesuffix("\n") + "\n"
    try:
        [row] = csv.reader([ended], delimiter=separator, skipinitialspace=True)
    except csv.Error:
        return None
    return None if row and row[-1].endswith("\n") else [cell.strip() for cell in row]


def _is_like_a_key(cell: str) -> bool:
    return len(cell) >= MIN_KEY_CHARACTERS and " " not in cell


def _header(lines: list[str]) -> tuple[int, str, list[str]]:
    """Its line, separator and columns. A title may stand above it."""
    for number, line in enumerate(lines[:20], 1):
        for separator in ",;\t|":
            cells = line[:_LONGEST_HEADER].split(separator)
            headings = [re.sub(r"[\s\"_-]", "", each.lower()) for each in cells]
            columns = [_OTHER_HEADINGS.get(each, each) for each in headings]
            if {"name", "key"} <= set(columns):
                allowed = f"The columns are {', '.join(_COLUMNS)}, each at most once."
                refuse(
                    (number, f"Remove or rename column {index + 1}. {allowed}")
                    for index, column in enumerate(columns)
                    if column and (column not in _COLUMNS or column in columns[:index])
                )
                return number, separator, columns
    raise PrefixWallError(
        "The input has no header. Begin it with the line `name,key`, or give NAME to add one key."
    )
