"""What the readers of all formats have in common."""

import functools
import hashlib
import math
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from prefixwall.core.rule import ID_BYTES, Namespace, Requester, Sharing

Record = dict[str, Any]

# How exports spell a missing value.
_NULLS = frozenset(
    {"", "null", "NULL", "None", "NaN", "nan", "NaT", "<NA>", "N/A", "\\N", "undefined"}
)
_PUNCTUATION = re.compile(r"[\W_]+")


class RecordError(Exception):
    """One record is unusable. The reader adds where it is. The message never quotes the record."""


class UnservedError(Exception):
    """A sound record with nothing to replay. The message completes "Skipped 3 records: "."""


@dataclass(slots=True)
class Place:
    """Where reading has got to, for error messages."""

    file: str
    unit: str = ""
    number: int = 0

    def __str__(self) -> str:
        return f"{self.file}, {self.unit} {max(self.number, 1)}" if self.unit else self.file


def name_to_id(name: str) -> bytes:
    return hashlib.sha256(name.encode(errors="surrogatepass")).digest()[:ID_BYTES]


def requester_of(tenant: str, namespace: str = "", sharing: Sharing = Sharing.FULL) -> Requester:
    return Requester(
        Namespace(name_to_id(f"{len(tenant)}:{tenant}{namespace}")),
        name_to_id(tenant),
        sharing,
    )


@functools.lru_cache(4096)
def plain_name(name: str) -> str:
    """The same for `user_id`, `userId` and `User ID`."""
    return _PUNCTUATION.sub("", name).lower()


def plain_names(spelt: str) -> tuple[str, ...]:
    return tuple(map(plain_name, spelt.split()))


def is_null(value: object) -> bool:
    if isinstance(value, str):
        return value.strip() in _NULLS
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_filled(value: object) -> bool:
    return not is_null(value) and value not in ([], {})


def counted(number: int, noun: str = "record") -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def with_counts(fields: Counter[str]) -> str:
    return ", ".join(f"{label} in {counted(count)}" for label, count in fields.most_common())
