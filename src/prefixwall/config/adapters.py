"""Patterns for the names of LoRA adapters. No two tenants can match one name by `{tenant}`."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from prefixwall.config.issuers import split_tenant_name

TENANT = "{tenant}"
OWN_FOLDER = (f"{TENANT}/*",)
# Together these bound the time that a match can take.
LONGEST_NAME, _MOST_WILDCARDS = 512, 2

_PATTERN = re.compile(r"[^{}\s]{1,256}|[^{}\s*#]{0,128}\{tenant\}(/[^{}\s#]{1,128})?")
# A token's tenant is ISSUER#CLAIM, and an issuer may hold slashes. No other name has a # or a /.
_OWNER = "(?P<owner>(?:[^#]+#)?[^/#]+)"


def check_pattern(pattern: str) -> str:
    folder, slash, _ = pattern.partition("/")
    if pattern.count("*") > _MOST_WILDCARDS or (slash and "*" in folder):
        raise ValueError(
            f"not a pattern. It may have {_MOST_WILDCARDS} wildcards, and none before its first /, "
            "where a tenant's name goes"
        )
    if not _PATTERN.fullmatch(pattern):
        raise ValueError(
            f"not a pattern. Write a name with no spaces, in which * is a wildcard. {TENANT} may "
            "come once, before any *, and must be last or be followed by a /. Otherwise one "
            "tenant's name could match another's adapters"
        )
    return pattern


def owner_name(tenant: str) -> str:
    """What `{tenant}` stands for."""
    if not split_tenant_name(tenant):
        return tenant
    issuer, _, claim = tenant.partition("#")
    return f"{issuer}#{claim.replace('/', '%2F')}"


def owner_under(pattern: str, adapter: str) -> str | None:
    """What `{tenant}` matches in the name: "" if the pattern has none, None if no match."""
    # An engine that finds adapters on disk would follow ".." into another tenant's folder.
    is_name = len(adapter) <= LONGEST_NAME and ".." not in adapter.split("/")
    match = is_name and _compiled(pattern).fullmatch(adapter)
    return match.groupdict().get("owner", "") if match else None


@functools.lru_cache(4096)
def _compiled(pattern: str) -> re.Pattern[str]:
    """A * stops at a slash, so that "sql*" cannot reach a tenant named "sqlcorp"."""
    never = "#" if TENANT in pattern else r"\n"
    parts = [re.escape(part).replace(r"\*", f"[^/{never}]*") for part in pattern.split("/")]
    if pattern.rpartition("/")[2] == "*":
        parts[-1] = f"[^{never}]+"
    return re.compile("/".join(parts).replace(re.escape(TENANT), _OWNER))


class SpeltOut:
    """The patterns that begin with a fixed folder. What they match is not given by name.

    Anyone may come to be called "meta", and must not thereby get another tenant's "meta/sql".
    """

    def __init__(self) -> None:
        self._by_folder = defaultdict[str, Counter[str]](Counter)

    def add(self, patterns: Iterable[str] | None, holders: int = 1) -> None:
        """Requests read it meanwhile, so each folder's counts are replaced whole."""
        for pattern in patterns or ():
            if not pattern.startswith(TENANT):
                folder = pattern.partition("/")[0]
                self._by_folder[folder] = self._by_folder[folder] + Counter({pattern: holders})

    def beside(self, owner: str) -> tuple[str, ...]:
        """Those that could match in the owner's folder."""
        return tuple(self._by_folder.get(owner.partition("/")[0], ()))


class Grant(NamedTuple):
    """The adapters of one principal."""

    owner: str
    patterns: tuple[str, ...]
    # What others have spelt out. The owner's name does not give it these.
    taken: tuple[str, ...] = ()

    def covers(self, adapter: str) -> bool:
        is_taken = any(owner_under(pattern, adapter) is not None for pattern in self.taken)
        return any(
            owner_under(pattern, adapter) in ("", self.owner)
            for pattern in self.patterns
            if not (is_taken and pattern.startswith(TENANT))
        )
