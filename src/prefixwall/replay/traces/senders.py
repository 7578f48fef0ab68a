"""Chooses the fields that name a record's tenant and end user, and keeps count of the choices."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from prefixwall.http.claude_code import without_session
from prefixwall.replay.traces.model import (
    RecordError,
    counted,
    is_null,
    name_to_id,
    plain_name,
    with_counts,
)
from prefixwall.replay.traces.names import END_USERS, Level
from prefixwall.replay.traces.scopes import Scope, SenderField, named_field

# As a flag's value.
NO_FIELD = "none"

_CREDENTIAL = re.compile(r"key|.*((api|access|secret|virtual)key|token|authorization)")
_MOST_VALUES_COUNTED = 1000
_MOST_FIELDS_COUNTED = 50
_SHORTEST_CLAUDE_CODE_ID = 100


class Senders:
    def __init__(self, field: str | None, user_field: str | None, infer_sessions: bool) -> None:
        self._field, self._user_field, self._infer_sessions = field, user_field, infer_sessions
        self._plain_user_field = plain_name(user_field or "")
        self.taken, self._taken_for_user = Counter[str](), Counter[str]()
        self._sessions = 0
        self._values = defaultdict[str, set[int]](set)
        self._level_of_number: dict[str, Level] = {}

    def find(self, scopes: list[Scope], optional: bool = False) -> tuple[str | None, str]:
        """The tenant, and the end user."""
        best: SenderField | None = None
        name = ""
        users: list[tuple[tuple[int, int], str, str]] = []
        for layout, values, _ in scopes:
            for field in layout.senders:
                if not (value := _name(values[field.key])) or self._is_user_field(field):
                    continue
                self._count_value(field.label, value)
                if best is None or field.rank < best.rank:
                    best, name = field, value
                if field.end_user_rank:
                    users.append((field.end_user_rank, field.label, value))
        tenant: str | None = None
        label = ""
        if self._infer_sessions:
            self._sessions += 1
        elif self._field == NO_FIELD:
            tenant = "all"
        elif self._field:
            label, name = self._field, _name(named_field(scopes, self._field))
            if not name:
                raise _no_tenant(f'"{label}"')
            tenant = _key_name(name) if _CREDENTIAL.fullmatch(plain_name(label)) else name
        elif best and best.rank[0] is not Level.UNSURE:
            label, tenant = best.label, self._at_level(name, best.rank[0])
        elif not optional:
            raise _no_tenant("tenant, team_id, org_id, user_id, user, api_key, session_id and kin")
        if label:
            self.taken[label] += 1
        if self._user_field:
            named = self._user_field != NO_FIELD and _name(named_field(scopes, self._user_field))
            users, label = [((0, 0), self._user_field, named)] if named else [], ""
        for _rank, user_label, user in sorted(users):
            # A user who stands for the tenant is not also its user, in whichever field.
            if user != name or not plain_name(label).endswith(END_USERS):
                self._taken_for_user[user_label] += 1
                return tenant, user
        return tenant, ""

    def check_user_field(self) -> None:
        if self._user_field not in (None, NO_FIELD) and not self._taken_for_user:
            raise RecordError(f'no record has "{self._user_field}". Correct --user-field')

    def count_session(self) -> None:
        self._sessions += 1

    def notes(self) -> Iterator[str]:
        if self._field == NO_FIELD and not self._infer_sessions:
            yield "Tenant: one for all records."
        for role, labels in (("Tenant", self.taken), ("User", self._taken_for_user)):
            if labels:
                yield f"{role}: {with_counts(labels)}."
        if self._sessions:
            yield f"Tenant: no field was taken in {counted(self._sessions)}; each session is one."
        if len(self.taken) + bool(self._sessions) > 1:
            yield (
                "No one field names the tenant in every record, so one customer may count as "
                "several tenants."
            )
        taken = set(map(plain_name, self.taken + self._taken_for_user))
        if others := [label for label in self._values if plain_name(label) not in taken]:
            fields = ", ".join(f"{label} ({self._spread(label)})" for label in others)
            yield f"Passed over for the tenant: {fields}. Choose with --tenant-field."

    def _is_user_field(self, field: SenderField) -> bool:
        wanted = self._plain_user_field
        return bool(wanted) and wanted in (plain_name(field.label), plain_name(field.key))

    def _at_level(self, name: str, level: Level) -> str:
        if level is Level.KEY:
            return _key_name(name)
        # Team 7 is not user 7.
        if name.isdecimal() and self._level_of_number.setdefault(name, level) is not level:
            return f"{level.name.lower()}:{name}"
        return name

    def _count_value(self, label: str, name: str) -> None:
        if label in self._values or len(self._values) < _MOST_FIELDS_COUNTED:
            seen = self._values[label]
            if len(seen) < _MOST_VALUES_COUNTED:
                seen.add(hash(name))

    def _spread(self, label: str) -> str:
        count = len(self._values[label])
        return counted(count, "value") + " or more" * (count == _MOST_VALUES_COUNTED)


def _name(value: object) -> str:
    if isinstance(value, str):
        name = value.strip()
        if len(name) >= _SHORTEST_CLAUDE_CODE_ID:
            return without_session(name)
        return "" if is_null(name) else name
    if isinstance(value, dict):
        return _name(value.get("id") or value.get("name"))
    # A column of numbers with gaps in it is often saved as floats.
    if type(value) is int or (isinstance(value, float) and value.is_integer()):
        return str(int(value))
    return ""


def _key_name(key: str) -> str:
    """Tenants' names reach the output, and a key must not."""
    return f"key:{name_to_id(key).hex()[:16]}"


def _no_tenant(looked_for: str) -> RecordError:
    return RecordError(
        f"no tenant field (looked for {looked_for}). Policies differ in what tenants share, so "
        'add "tenant" to each request, name your field with --tenant-field (none, if there is one '
        "tenant), or let sessions stand for tenants with --infer-sessions"
    )
