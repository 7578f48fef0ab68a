"""Changes to prefixwall.toml. Each keeps the file's comments, and lands whole or not at all."""

import contextlib
import json
import os
import stat
import tempfile
import time
import tomllib
from collections.abc import Container, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import tomlkit
from filelock import FileLock
from tomlkit.exceptions import TOMLKitError

from prefixwall.config.additions import Addition
from prefixwall.config.initial import create_secret
from prefixwall.config.issuers import split_tenant_name
from prefixwall.config.keys import Role, digest, keys_with_id, new_id, new_key
from prefixwall.config.reading import (
    MAX_CONFIG_BYTES,
    is_open_for_writing,
    parse_config,
    read_config_text,
    validate_config,
    validate_values,
)
from prefixwall.config.schema import Config
from prefixwall.errors import PrefixWallError

# A writer that is just finishing gets this long.
_WRITER_SECONDS = 0.5

Values = dict[str, Any]


def add_key(path: Path, name: str, role: Role = Role.TENANT, gateways: Sequence[str] = ()) -> str:
    """Creates the secret and the holder where they are missing."""
    return add_keys(path, [name], role, gateways)[0]


def add_keys(
    path: Path, names: list[str], role: Role = Role.TENANT, gateways: Sequence[str] = ()
) -> list[str]:
    keys, rules = [new_key() for _ in names], {"gateways": list(gateways)} if gateways else {}
    pairs = zip(names, keys, strict=True)
    add_digests(path, role, [Addition(name, digest(key), rules) for name, key in pairs])
    return keys


def add_digests(
    path: Path, role: Role, additions: Iterable[Addition], seen_listed: Container[str] = ()
) -> None:
    """`seen_listed` are holders that the caller has found in the file."""
    with contextlib.ExitStack() as undo, edit(path) as (values, config):
        holders = values.setdefault(role.table, {})
        for name, key_digest, rules, _ in additions:
            require_fit(config, role, rules)
            # If an import has taken the tenant, a new table would hide it and loosen its rules.
            if name not in holders and name in seen_listed:
                raise _has_left(path, name)
            if name not in holders:
                is_tenant = role is Role.TENANT
                holders[name] = {"id": new_id(), **rules_of_new_tenant(config)} if is_tenant else {}
            holders[name] |= rules
            if key_digest not in map(str.lower, holders[name].setdefault("keys", [])):
                holders[name]["keys"].append(key_digest)
        create_secret(path.parent / config.secret_file, undo)
        undo.pop_all()


def set_rules(path: Path, name: str, rules: Values) -> None:
    """Of a tenant that the caller has found in the file. None puts one back to its default."""
    with edit(path) as (values, config):
        if name not in config.tenants:
            raise _has_left(path, name)
        table = values["tenants"][name] | rules
        values["tenants"][name] = {key: value for key, value in table.items() if value is not None}


def _has_left(path: Path, name: str) -> PrefixWallError:
    return PrefixWallError(f"{name!r} has just left {path}, as in an import. Try again.")


def require_fit(config: Config, role: Role, rules: Values) -> None:
    """Raises unless a holder of this role can have these rules."""
    if rules and role is not Role.TENANT:
        flag = next(iter(rules)).removesuffix("s")
        raise PrefixWallError(f"Only a tenant takes --{flag}. Leave it out.")
    if unknown := sorted(set(rules.get("gateways") or ()).difference(config.gateways)):
        raise PrefixWallError(
            f"The config has no gateway {unknown[0]!r}. See `prefixwall keys list`."
        )


def rules_of_new_tenant(config: Config) -> Values:
    """A gateway may already use the name. Listing it must not loosen its rules or merge caches."""
    rules: Values = config.defaults.model_dump(exclude_defaults=True) if config.gateways else {}
    # Every tenant has these from `[defaults]` anyway.
    rules.pop("adapters", None)
    if len(config.gateways) > 1:
        rules["gateways"] = []
    return rules


def revoke_keys(path: Path, name: str, role: Role, key_id: str | None) -> int:
    """Revokes the key whose digest begins with `key_id` or, without one, all of the holder's."""
    with edit(path) as (values, config):
        if name not in getattr(config, role.table):
            raise PrefixWallError(f"{path} has no {role} {name!r}. See `prefixwall keys list`.")
        held = getattr(config, role.table)[name].keys
        revoked = keys_with_id(held, key_id)
        if key_id is not None and len(revoked) != 1:
            raise PrefixWallError(
                f"That id matches {len(revoked)} of the keys of {name!r}. Take the id from "
                "`prefixwall keys list`."
            )
        values[role.table][name]["keys"] = [key for key in held if key not in revoked]
    return len(revoked)


def rotate_namespace(path: Path, name: str) -> None:
    with edit(path) as (values, config):
        listed = config.tenants.get(name)
        if not listed:
            require_unlisted_tenant(config, name)
        if listed:
            values["tenants"][name]["id"] = new_id()
        if config.gateways or not listed:
            # For whoever has this name and no table, now or later. Giving it a table instead would
            # merge several gateways' tenants, and take them out of [defaults].
            values.setdefault("rotations", {})[name] = new_id()


def require_unlisted_tenant(config: Config, name: str) -> None:
    """Raises unless a gateway or a token could give this name."""
    validate_values({"rotations": {name: new_id()}})
    if of_token := split_tenant_name(name):
        if all(table.issuer != of_token[0] for table in config.issuers.values()):
            raise PrefixWallError(
                f"The config has no issuer {of_token[0]!r}. Before the #, write the value of "
                "`issuer`, not the name of its table."
            )
    elif not config.gateways:
        hint = " A token's tenant is named ISSUER#CLAIM." if config.issuers else ""
        raise PrefixWallError(f"There is no tenant {name!r}. See `prefixwall keys list`.{hint}")


def set_keys(path: Path, **changes: object) -> None:
    """Sets top-level keys; None removes one."""
    with edit(path) as (values, _):
        for key, value in changes.items():
            if value is None:
                values.pop(key, None)
            else:
                values[key] = value


@contextlib.contextmanager
def edit(path: Path) -> Iterator[tuple[Values, Config]]:
    """Yields the file's values, to be changed in place, and the config that they made before."""
    try:
        # Before the lock, so that a mistyped path leaves no lock file.
        read_config_text(path)
        with FileLock(f"{path}.lock"):
            before = read_config_text(path)
            config, values = parse_config(before, path), tomllib.loads(before)
            yield values, config
            _replace(path.resolve(), before, _checked_text(path, before, values))
    except OSError as error:
        raise PrefixWallError(f"{error.filename or path}: {error.strerror}.") from None


def _checked_text(path: Path, old_text: str, values: Values) -> str:
    validate_config(values, path)
    # Through JSON, so that tuples and enums compare equal to what is read back.
    text = _rewrite(old_text, json.loads(json.dumps(values)))
    if text is None:
        raise PrefixWallError(
            f"{path}: this change cannot be made in the file's layout, so nothing was changed. "
            "Write each holder as a table of its own, such as [tenants.NAME]."
        )
    if len(text.encode()) > MAX_CONFIG_BYTES:
        raise PrefixWallError(
            f"{path}: this change would take it past the 16 MiB that a config may have, so "
            "nothing was changed. Remove tenants, or let a gateway name them."
        )
    return text


def _rewrite(text: str, wanted: Values) -> str | None:
    """Text that reads back as exactly `wanted`, or None if this layout cannot be edited so."""
    old = tomllib.loads(text)
    # In some layouts tomlkit puts a new table above keys that then belong to it. The second try
    # writes new tables at the end of the file.
    for append_tables in (False, True):
        with contextlib.suppress(TOMLKitError, LookupError, ValueError):
            document = tomlkit.parse(text)
            new_tables = _update(document, old, wanted, append_tables)
            rewritten = tomlkit.dumps(document)
            if new_tables:
                rewritten = f"{rewritten.rstrip()}\n\n{tomlkit.dumps(new_tables)}"
            if tomllib.loads(rewritten) == wanted:
                return rewritten
    return None


def _update(table: Any, old: Values, new: Values, append_tables: bool) -> Values:
    """Returns the new tables that are left for the caller to append."""
    left_over = {}
    for key in old.keys() - new.keys():
        del table[key]
    for key, value in new.items():
        before = old.get(key)
        if value == before:
            continue
        if isinstance(value, dict) and isinstance(before, dict):
            if inner := _update(table[key], before, value, append_tables):
                left_over[key] = inner
        elif isinstance(value, dict) and append_tables:
            left_over[key] = value
        elif isinstance(value, list) and isinstance(before, list):
            _update_list(table[key], before, value)
        else:
            table[key] = value
    return left_over


def _update_list(array: Any, old: list[Any], new: list[Any]) -> None:
    """Item by item, so that comments on the items that stay are kept."""
    kept = 0
    for item in old:
        if new[kept : kept + 1] == [item]:
            kept += 1
        else:
            del array[kept]
    array.extend(new[kept:])


def _replace(path: Path, before: str, text: str) -> None:
    descriptor, name = tempfile.mkstemp(dir=path.parent)
    staged = Path(name)
    try:
        with os.fdopen(descriptor, "w", encoding="utf-8", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(descriptor)
        # A server that runs as another user must still be able to read it.
        status = path.stat()
        staged.chmod(stat.S_IMODE(status.st_mode))
        with contextlib.suppress(PermissionError):
            os.chown(staged, status.st_uid, status.st_gid)
        # Editors do not take our lock, so look for one at work. If even our own closed file
        # looks open, this file system cannot tell.
        deadline = time.monotonic() + _WRITER_SECONDS
        while in_use := is_open_for_writing(path) and not is_open_for_writing(staged):
            if time.monotonic() > deadline:
                break
            time.sleep(_WRITER_SECONDS / 20)
        if in_use or read_config_text(path) != before:
            raise PrefixWallError(
                f"{path}: another program is writing it, so nothing was changed. Try again."
            )
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)
