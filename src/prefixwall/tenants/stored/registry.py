"""Changes to the tenants in the database. Each lands whole or not at all."""

import contextlib
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, Row, delete, func, inspect, select, update

from prefixwall.config.adapters import TENANT
from prefixwall.config.additions import Addition, refuse, rule_conflicts
from prefixwall.config.editing import require_unlisted_tenant
from prefixwall.config.keys import digest, key_id, keys_with_id, new_id, new_key
from prefixwall.config.reading import validate_values
from prefixwall.config.schema import Config, Tenant
from prefixwall.errors import PrefixWallError
from prefixwall.store.changes import ADD_KEYS, FORGET, REMOVE, changing, tightenings_after
from prefixwall.store.database import Database
from prefixwall.store.presence import Confirmations, confirm
from prefixwall.store.tables import catalogue, changes, entries, tenant_keys, tenants
from prefixwall.store.tightenings import Step, Tightening
from prefixwall.tenants.stored.rows import StoredTenant

MAX_KEYS = 100
_ADD_KEY = "add key"
_CREATE = "create"
_MAY_BE_ANOTHERS = (
    "They may be another customer's. Withdraw them, add the tenant, and add any again."
)
_PAGE_ROWS = 2000
_HISTORY_ROWS = 50

# Keys of a tenant's table. None puts one back to its default.
Rules = Mapping[str, Any]


class NotFoundError(PrefixWallError):
    pass


class ConflictError(PrefixWallError):
    pass


class _Draft:
    """A tenant while it is being changed."""

    def __init__(self, row: StoredTenant, connection: Connection) -> None:
        self.row, self.connection = row, connection
        # More for the log of changes, beside what is taken from the row.
        self.details: Step = {}

    def require_listed(self) -> None:
        if not self.row.is_listed:
            raise NotFoundError(f"No tenant is named {self.row.name!r}.")

    def set_rules(self, rules: Rules) -> None:
        values = self.row.table.model_dump() | dict(rules)
        values = {key: value for key, value in values.items() if value is not None}
        checked = validate_values({"tenants": {self.row.name: values}})
        self.row = self.row.with_table(checked.tenants[self.row.name])

    def set_keys(self, keys: Sequence[str]) -> None:
        self.row = self.row._replace(key_digests=" ".join(keys))

    def add_key(self, key_digest: str, rules: Rules, rules_if_new: Rules | None) -> None:
        if not self.row.is_listed and rules_if_new is not None:
            self.row = self.row._replace(id=new_id())
            self.set_rules({**rules_if_new, **rules})
        else:
            self.require_listed()
            self.set_rules(rules)
        if key_digest in self.row.keys:
            return
        if len(self.row.keys) >= MAX_KEYS:
            raise ConflictError(f"A tenant may have {MAX_KEYS} keys. Revoke some first.")
        self.set_keys([*self.row.keys, key_digest])

    def rotate(self) -> None:
        self.row = self.row._replace(id=new_id() if self.row.is_listed else None, rotation=new_id())

    def remove(self) -> None:
        self.row = StoredTenant(self.row.name, rotation=new_id())


class TenantRegistry:
    """`by` goes into the log of changes. Call `confirm` after a change."""

    def __init__(self, database: Database, config: Config, by: str) -> None:
        self.database, self.config, self.by = database, config, by
        self.revision, self._has_tightened = 0, False

    def find(self, name: str) -> StoredTenant | None:
        with self.database.reading() as connection:
            row = _row(connection, name)
        return row if row.is_listed else None

    def page(self, after: str = "", limit: int = _PAGE_ROWS) -> list[StoredTenant]:
        query = select(tenants).where(tenants.c.name > after, tenants.c.rules.is_not(None))
        with self.database.reading() as connection:
            rows = connection.execute(query.order_by(tenants.c.name).limit(limit))
            return [StoredTenant(*row) for row in rows]

    def __iter__(self) -> Iterator[StoredTenant]:
        after = ""
        while page := self.page(after):
            yield from page
            after = page[-1].name

    def history(self, name: str) -> Sequence[Row[Any]]:
        """Its latest changes, newest first."""
        query = select(changes).where(changes.c.tenant == name).order_by(changes.c.revision.desc())
        with self.database.reading() as connection:
            return connection.execute(query.limit(_HISTORY_ROWS)).all()

    def create(self, name: str, rules: Rules) -> tuple[StoredTenant, str]:
        """The new tenant and its key."""
        key = new_key()
        with self._changing(_CREATE, name) as draft:
            if draft.row.is_listed:
                raise ConflictError(f"There is a tenant named {name!r} already.")
            if rules.get("adapters") is None and (draft.row.revision or self.config.gateways):
                # The name has been, or may be, another tenant's. So may the adapters under it.
                usual = self.config.adapters_under(self.config.defaults)
                rules = {**rules, "adapters": [each for each in usual if TENANT not in each]}
            draft.row = draft.row._replace(id=new_id())
            draft.set_rules(rules)
            draft.set_keys([digest(key)])
        return draft.row, key

    def add_key(
        self, name: str, key_digest: str, rules: Rules, rules_if_new: Rules | None = None
    ) -> StoredTenant:
        """With `rules_if_new`, a tenant that is missing is created."""
        with self._changing(_ADD_KEY, name) as draft:
            draft.add_key(key_digest, rules, rules_if_new)
        return draft.row

    def add_keys(self, additions: Sequence[Addition], rules_if_new: Rules) -> None:
        """As one change, and in a few statements, since all other writers wait for it."""
        with changing(self.database, ADD_KEYS, None, self.by) as pending:
            connection, revision = pending.connection, pending.revision
            before = {row.name: StoredTenant(*row) for row in connection.execute(select(tenants))}
            listed = {name: row.table for name, row in before.items() if row.is_listed}
            with_entries = set(connection.scalars(select(entries.c.tenant).distinct()))
            problems = list(rule_conflicts(additions, listed))
            after: dict[str, StoredTenant] = {}
            for name, key_digest, rules, line in additions:
                draft = _Draft(after.get(name) or before.get(name, StoredTenant(name)), connection)
                if name not in listed and name in with_entries:
                    problems.append((line, f"The name has entries of its own. {_MAY_BE_ANOTHERS}"))
                try:
                    draft.add_key(key_digest, rules, rules_if_new)
                except ConflictError as error:
                    problems.append((line, str(error)))
                if draft.row != before.get(name):
                    after[name] = draft.row._replace(revision=revision)
            refuse(problems)
            self._save(connection, [(before.get(n, StoredTenant(n)), after[n]) for n in after])
            kinds = {(row.group_name, _is_unshared(row)): row for row in after.values()}
            for member in (row for row in kinds.values() if row.group_name):
                self._check_group(connection, member)
        self.revision, self._has_tightened = revision, False

    def key_holders(self) -> dict[str, str]:
        """The tenants' names, by the digests of their keys."""
        with self.database.reading() as connection:
            return {row.digest: row.tenant for row in connection.execute(select(tenant_keys))}

    def revocations(self) -> set[str]:
        """The ids of revoked keys, as far back as the log of changes goes."""
        with self.database.reading() as connection:
            logged = tightenings_after(connection, 0, None)
        return {id for each in logged for step in each.steps for id in step.get("revoked", ())}

    def require_no_members(self, groups: Container[str | None]) -> None:
        """Of groups that are to be in the config file."""
        query = select(tenants.c.name, tenants.c.group_name)
        with self.database.reading() as connection:
            members = connection.execute(query.where(tenants.c.group_name.is_not(None))).all()
        for name, group in members:
            if group in groups and name not in self.config.tenants:
                raise _in_both_places(group, "the database")

    def change(self, name: str, rules: Rules) -> StoredTenant:
        with self._changing("change", name) as draft:
            draft.require_listed()
            draft.set_rules(rules)
        return draft.row

    def revoke(self, name: str, key_id: str | None, even_if_in_file: bool = False) -> int:
        """Revokes the key with this id or, without one, all of the tenant's."""
        with self._changing("revoke", name, even_if_in_file) as draft:
            draft.require_listed()
            revoked = keys_with_id(draft.row.keys, key_id)
            if key_id is not None and len(revoked) != 1:
                raise NotFoundError(
                    f"That id matches {len(revoked)} of the keys of {name!r}. Take the id from "
                    "`prefixwall keys list`."
                )
            draft.set_keys([key for key in draft.row.keys if key not in revoked])
        return len(revoked)

    def rotate(self, name: str, even_if_in_file: bool = False) -> StoredTenant:
        """A name that is not listed may be that of a gateway's or an issuer's tenant."""
        with self._changing("rotate", name, even_if_in_file) as draft:
            if not draft.row.is_listed:
                require_unlisted_tenant(self.config, name)
            draft.rotate()
        return draft.row

    def remove(self, name: str) -> None:
        with self._changing(REMOVE, name) as draft:
            draft.require_listed()
            draft.remove()

    @contextlib.contextmanager
    def forgetting(
        self, name: str, counted_as: Sequence[str], again: Tightening | None = None
    ) -> Iterator[Connection]:
        """Revokes and rotates. Its rules stay, or a gateway could name it under looser ones.

        The caller deletes the rest in the same transaction.
        """
        with self._changing(FORGET, name, even_if_in_file=True, again=again) as draft:
            draft.set_keys([])
            draft.rotate()
            draft.details = {"names": counted_as}
            yield draft.connection

    def repeat(self, lost: Tightening) -> None:
        """Makes a change again. The tenant may itself have been lost."""
        [step] = lost.steps
        name, revoked = lost.tenant or "", step.get("revoked", ())
        in_file = self.config.tenants.get(name, Tenant())
        if any(key_id(key) in revoked for key in in_file.keys):
            raise ConflictError("the config file has one of those keys. Revoke it there first.")
        later = select(changes).where(changes.c.tenant == name, changes.c.steps.is_not(None))
        with self.database.reading() as connection:
            made = map(Tightening.of, connection.execute(later))
            has_newer_rules = any("rules" in e.steps[0] and e.time > lost.time for e in made)
        with self._changing(lost.action, name, even_if_in_file=True, again=lost) as draft:
            if lost.action == REMOVE:
                draft.remove()
            if step.get("rotated"):
                draft.rotate()
            if draft.row.is_listed and not has_newer_rules and (rules := step.get("rules")):
                draft.row = draft.row.with_table(Tenant.model_validate_json(rules))
            draft.set_keys([k for k in draft.row.keys if key_id(k) not in revoked])

    def confirm(self, file_may_overrule: bool = False) -> Confirmations:
        def objection(row: Row[Any]) -> str:
            is_overruled = row.overruled >= self.revision and not file_may_overrule
            return "its config file lists the tenant, and takes precedence" if is_overruled else ""

        return confirm(
            self.database,
            lambda row: row.revision >= self.revision,
            objection,
            for_keys=self._has_tightened,
        )

    @contextlib.contextmanager
    def _changing(
        self, action: str, name: str, even_if_in_file: bool = False, again: Tightening | None = None
    ) -> Iterator[_Draft]:
        if name in self.config.tenants and not even_if_in_file:
            raise ConflictError(
                f"{name!r} is listed in the config file. Change it there, or move it to the "
                "database with `prefixwall keys import`."
            )
        with changing(self.database, action, name, self.by, again) as pending:
            connection, revision = pending.connection, pending.revision
            draft = _Draft(before := _row(connection, name), connection)
            yield draft
            draft.row = after = draft.row._replace(revision=revision)
            if after.is_listed and not before.is_listed and name in self.config.upstream.accounts:
                raise ConflictError(
                    f"[upstream.accounts] names {name!r}, and only a tenant of the config file "
                    "gets its account. Add it with `prefixwall keys add`."
                )
            if after.group_name and after.rules != before.rules:
                self._check_group(connection, after)
            self._save(connection, [(before, after)])
            # One who signs up may take the name of a gateway's tenant, whose entries these are.
            if action in (REMOVE, _CREATE):
                delete_entries(connection, name)
            elif action == _ADD_KEY and not before.is_listed:
                own = select(entries.c.id).where(entries.c.tenant == name).limit(1)
                if entry := connection.scalar(own):
                    raise ConflictError(
                        f"{name!r} has entries of its own already, such as {entry}. "
                        + _MAY_BE_ANOTHERS
                    )
            pending.steps += filter(None, [_what_is_taken(before, after) | draft.details])
        # One of these that finds nothing to do may be the retry of one that was not confirmed.
        may_be_retry = action in ("revoke", "change")
        self.revision, self._has_tightened = revision, bool(pending.steps) or may_be_retry

    def _check_group(self, connection: Connection, member: StoredTenant) -> None:
        group = member.group_name
        if any(tenant.group == group for tenant in self.config.tenants.values()):
            raise _in_both_places(group, "the config file")
        is_other = (tenants.c.group_name == group) & (tenants.c.name != member.name)
        others = connection.scalars(select(tenants.c.rules).where(is_other).distinct()).all()
        if any(_is_unshared(StoredTenant("", each)) != _is_unshared(member) for each in others):
            raise ConflictError(
                f'Group "{group}" has one cache, so all of its tenants have `sharing = "none"` or '
                "none of them has. Give this one another group, or none."
            )

    def _save(self, connection: Connection, rows: list[tuple[StoredTenant, StoredTenant]]) -> None:
        """Takes each row as it was, and as it is to be."""
        values, added, revoked = [], [], []
        regrouped: dict[str | None, int] = {}
        for old, new in rows:
            values.append(new._replace(group_id=new.group_id if new.group_name else None)._asdict())
            added += [{"digest": key, "tenant": new.name} for key in {*new.keys} - {*old.keys}]
            revoked += list({*old.keys} - {*new.keys})
            # As in the config file, a group's cache belongs to exactly these members. One that
            # leaves, or is rotated, must not reach it again.
            if (old.identity, old.group_name) != (new.identity, new.group_name):
                regrouped |= dict.fromkeys({old.group_name, new.group_name} - {None}, new.revision)
        if values:
            insert = self.database.insert(tenants)
            upsert = insert.on_conflict_do_update(index_elements=["name"], set_={**insert.excluded})
            connection.execute(upsert, values)
        if revoked:
            connection.execute(delete(tenant_keys).where(tenant_keys.c.digest.in_(revoked)))
        if added:
            connection.execute(tenant_keys.insert(), added)
        for group, revision in regrouped.items():
            members = update(tenants).where(tenants.c.group_name == group)
            connection.execute(members.values(group_id=new_id(), revision=revision))


def count_by_rules(url: str, name: str | None = None) -> Counter[Tenant]:
    """Changes nothing, not even a database that is empty or of an older format."""
    query = select(tenants.c.rules, func.count()).where(tenants.c.rules.is_not(None))
    query = query if name is None else query.where(tenants.c.name == name)
    with contextlib.closing(Database(url)) as database:
        if database.is_empty():
            return Counter()
        with database.reading() as connection:
            database.is_current(connection)
            # Format 1 has no tenants.
            if not inspect(connection).has_table(tenants.name):
                return Counter()
            rows = connection.execute(query.group_by(tenants.c.rules)).all()
    return Counter({StoredTenant("", rules).table: count for rules, count in rows})


def delete_entries(connection: Connection, tenant: str, of_any_gateway: bool = False) -> int:
    its = entries.c.tenant == tenant
    if of_any_gateway and "#" not in tenant:
        its |= func.substr(entries.c.tenant, 1, len(tenant) + 1) == f"{tenant}~"
    if count := connection.execute(delete(entries).where(its)).rowcount:
        connection.execute(update(catalogue).values(revision=catalogue.c.revision + 1))
    return count


def _what_is_taken(before: StoredTenant, after: StoredTenant) -> Step:
    """Any change of rules counts, since one can loosen and tighten at once."""
    step = {
        "revoked": [key_id(key) for key in before.keys if key not in after.keys],
        "rules": before.is_listed and after.rules != before.rules and after.rules,
        "rotated": after.rotation != before.rotation,
    }
    return {name: value for name, value in step.items() if value}


def _row(connection: Connection, name: str) -> StoredTenant:
    # No name has other characters, and PostgreSQL would take some of them for a fault of its own.
    is_storable = name.isascii() and name.isprintable()
    row = is_storable and connection.execute(select(tenants).where(tenants.c.name == name)).first()
    return StoredTenant(*row) if row else StoredTenant(name)


def _in_both_places(group: str | None, place: str) -> ConflictError:
    return ConflictError(
        f'Group "{group}" is in {place}, and a group cannot be in both places. '
        "Move the file's tenants to the database with `prefixwall keys import`."
    )


def _is_unshared(row: StoredTenant) -> bool:
    return row.table.sharing == "none"
