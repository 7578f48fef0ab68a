"""Chooses the fields that name a record's tenant and end user, and keeps count of the choices."""

import functools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from prefixwall.http.claude_code import without_session
from prefixwall.replay.traces import names
from prefixwall.replay.traces.fields import SHAPES_KEPT, Flat, Shape, at
from prefixwall.replay.traces.formats import Format
from prefixwall.replay.traces.model import (
    Record,
    RecordError,
    counted,
    is_null,
    name_to_id,
    plain_name,
    plain_names,
    with_counts,
)

# As a flag's value.
NO_FIELD = "none"

_KINDS = {name: kind for kind, spelt in names.SENDERS.items() for name in plain_names(spelt)}
_USER_NAMES = plain_names(f"{names.USER} {names.END_USER} x-prefixwall-user")
_CREDENTIAL = re.compile(r"key|.*((api|access|secret|virtual)key|token|authorization)")
# Its last step names one session of the role.
_ASSUMED_ROLE = re.compile(r"((?:arn:.*:)?assumed-role/[^/]+)/.*")
_MOST_VALUES_COUNTED = 1000
_MOST_FIELDS_COUNTED = 50
_SHORTEST_CLAUDE_CODE_ID = 100


class SenderFields(NamedTuple):
    """The labels in records of one shape."""

    # Each with the kind of name that it holds.
    tenants: dict[str, str]
    # All of the first group that a record fills name its user together.
    users: list[list[str]]
    # For the notes: these could have named the tenant.
    candidates: list[str]


@dataclass(slots=True)
class Named:
    tenant: str | None
    user: str
    tenant_label: str
    user_labels: list[str]
    fields: SenderFields


class Senders:
    def __init__(self, field: str | None, user_field: str | None, infer_sessions: bool) -> None:
        self._field, self._user_field, self._infer_sessions = field, user_field, infer_sessions
        self.taken, self._taken_for_user = Counter[str](), Counter[str]()
        self._sessions = 0
        self._values = defaultdict[str, set[int]](set)
        self._kind_of_number: dict[str, str] = {}
        self.fields = functools.lru_cache(SHAPES_KEPT)(self._fields)

    def find(self, flat: Flat, kind: Format, request: str, optional: bool) -> Named:
        """Counts nothing, since the record may yet prove odd."""
        values, fields = flat.values, self.fields(flat.shape, kind, request)
        for label in fields.tenants:
            if name := _name(values[label]):
                tenant: str | None = self._tenant(name, fields.tenants[label])
                break
        else:
            label = name = ""
            tenant = self._without_tenant(optional)
        for group in fields.users:
            users = {one: user for one in group if (user := _name(values[one]))}
            if name in users.values() and plain_name(label).endswith(_USER_NAMES):
                # A user who stands for the tenant is not also its user, in whichever field.
                users = {one: user for one, user in users.items() if user != name}
            if users:
                # As `http.bodies.end_user` names it.
                distinct = sorted(set(users.values()))
                user = json.dumps(distinct) if len(distinct) > 1 else distinct[0]
                return Named(tenant, user, label, list(users), fields)
        return Named(tenant, "", label, [], fields)

    def count(self, found: Named, values: Record) -> None:
        if found.tenant_label:
            self.taken[found.tenant_label] += 1
        elif found.tenant is None:
            self._sessions += 1
        for label in found.user_labels:
            self._taken_for_user[label] += 1
        for label in found.fields.candidates:
            is_taken = label == found.tenant_label or label in found.user_labels
            if not is_taken and (name := _name(values[label])):
                self._count_value(label, name)

    def check_user_field(self) -> None:
        if self._user_field not in (None, NO_FIELD) and not self._taken_for_user:
            raise RecordError(f'no record has "{self._user_field}". Correct --user-field')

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
        taken = self.taken + self._taken_for_user
        if others := [label for label in self._values if label not in taken]:
            fields = ", ".join(f"{label} ({self._spread(label)})" for label in others)
            yield f"Passed over for the tenant: {fields}. Choose with --tenant-field."

    def _fields(self, shape: Shape, kind: Format, request: str) -> SenderFields:
        def find_named(field: str) -> list[str]:
            return [] if field == NO_FIELD else shape.named(field, kind.places, request)

        tenants = {
            label: _KINDS.get(name, "") for label, name in shape.find(kind.tenants, request).items()
        }
        known = shape.find(at(kind.places, " ".join(names.SENDERS.values())), request)
        candidates = [*tenants, *known, *shape.like(names.LIKE_A_SENDER, kind.places, request)]
        if self._user_field:
            users = [[label] for label in find_named(self._user_field)]
            tenants = {label: of for label, of in tenants.items() if [label] not in users}
        else:
            users = [
                *([label] for label in shape.find(kind.proxy_users, request)),
                list(shape.find(kind.request_users, request)),
                *([label] for label in shape.find(kind.users, request)),
            ]
        if self._infer_sessions:
            tenants = {}
        elif self._field:
            is_key = _CREDENTIAL.fullmatch(plain_name(self._field))
            tenants = dict.fromkeys(find_named(self._field), "key" if is_key else "")
        return SenderFields(tenants, list(filter(None, users)), list(dict.fromkeys(candidates)))

    def _tenant(self, name: str, kind: str) -> str:
        if kind == "key":
            # Tenants' names reach the output, and a key must not.
            return f"key:{name_to_id(name).hex()[:16]}"
        # Team 7 is not user 7.
        if name.isdecimal() and self._kind_of_number.setdefault(name, kind) != kind:
            return f"{kind}:{name}"
        return role[1] if "/" in name and (role := _ASSUMED_ROLE.fullmatch(name)) else name

    def _without_tenant(self, optional: bool) -> str | None:
        if self._infer_sessions or (optional and not self._field):
            return None
        if self._field == NO_FIELD:
            return "all"
        usual = "tenant, team_id, org_id, user_id, user, api_key, session_id and kin"
        looked_for = f'"{self._field}"' if self._field else usual
        raise RecordError(
            f"no tenant field (looked for {looked_for}). Policies differ in what tenants share, so "
            'add "tenant" to each request, name your field with --tenant-field (none, if there is '
            "one tenant), or let sessions stand for tenants with --infer-sessions"
        )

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
