"""Changes to prefixwall.toml. Each keeps the file's comments, and lands whole or not at all."""

import contextlib
import os
import secrets
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tomlkit
from filelock import FileLock

from prefixwall.errors import PrefixWallError
from prefixwall.identity.config import Config
from prefixwall.identity.config_file import parse_config, read_config_text
from prefixwall.identity.keys import Role, digest, new_key
from prefixwall.identity.secret import SECRET_BYTES, SECRET_VARIABLE

_NEW_CONFIG = 'policy = "quorum"\nsecret_file = "prefixwall.secret"\n'


def add_key(path: Path, name: str, role: Role = Role.TENANT) -> str:
    """Creates the config, the secret and the holder where they are missing."""
    return add_keys(path, [name], role)[0]


def add_keys(path: Path, names: list[str], role: Role = Role.TENANT) -> list[str]:
    keys = [new_key() for _ in names]
    with edit(path, create=True) as (document, config):
        for name, key in zip(names, keys, strict=True):
            holder = _holder(document, role, name)
            if role is Role.TENANT and name not in config.tenants:
                holder["id"] = _new_id()
            holder.setdefault("keys", []).append(digest(key))
        if SECRET_VARIABLE not in os.environ:
            _create_secret(path.parent / config.secret_file)
    return keys


def revoke_keys(path: Path, name: str, role: Role, key_id: str | None) -> int:
    """Revokes the key whose digest begins with `key_id` or, without one, all of the holder's."""
    with edit(path) as (document, config):
        if name not in getattr(config, role.table):
            raise PrefixWallError(f"{path} has no {role} {name!r}. See `prefixwall keys list`.")
        held = getattr(config, role.table)[name].keys
        start = f"sha256:{(key_id or '').lower().removeprefix('sha256:')}"
        revoked = [key for key in held if key.startswith(start)]
        if key_id is not None and len(revoked) != 1:
            raise PrefixWallError(
                f"That id matches {len(revoked)} of the keys of {name!r}. Take the id from "
                "`prefixwall keys list`."
            )
        document[role.table][name]["keys"] = [key for key in held if key not in revoked]
    return len(revoked)


def rotate_namespace(path: Path, name: str) -> None:
    with edit(path) as (document, config):
        if name not in config.tenants and not config.gateways:
            raise PrefixWallError(f"{path} has no tenant {name!r}. See `prefixwall keys list`.")
        tenant = _holder(document, Role.TENANT, name)
        if name not in config.tenants:
            # A gateway's tenant becomes a listed one, which [defaults] no longer covers.
            tenant.update(config.defaults.model_dump(exclude_defaults=True))
        tenant["id"] = _new_id()


def set_keys(path: Path, **values: object) -> None:
    """Sets top-level keys; None removes one."""
    with edit(path) as (document, _):
        for key, value in values.items():
            if value is None:
                document.pop(key, None)
            else:
                document[key] = value


@contextlib.contextmanager
def edit(path: Path, create: bool = False) -> Iterator[tuple[Any, Config]]:
    try:
        if not create:
            read_config_text(path)
        with FileLock(f"{path}.lock"):
            text = _NEW_CONFIG if create and not path.exists() else read_config_text(path)
            config = parse_config(text, path)
            document = tomlkit.parse(text)
            yield document, config
            text = tomlkit.dumps(document)
            parse_config(text, path)
            _replace(path.resolve(), text)
    except OSError as error:
        raise PrefixWallError(f"{error.filename or path}: {error.strerror}.") from None


def _holder(document: Any, role: Role, name: str) -> Any:
    holders = document.setdefault(role.table, tomlkit.table(is_super_table=True))
    return holders.setdefault(name, {})


def _new_id() -> str:
    return secrets.token_hex(16)


def _create_secret(path: Path) -> None:
    with contextlib.suppress(FileExistsError):
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        with os.fdopen(descriptor, "w") as file:
            file.write(secrets.token_hex(SECRET_BYTES) + "\n")


def _replace(path: Path, text: str) -> None:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=path.parent, delete=False) as file:
        try:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
            if path.exists():
                # A server that runs as another user must still be able to read it.
                before = path.stat()
                Path(file.name).chmod(stat.S_IMODE(before.st_mode))
                with contextlib.suppress(PermissionError):
                    os.chown(file.name, before.st_uid, before.st_gid)
            Path(file.name).replace(path)
        finally:
            Path(file.name).unlink(missing_ok=True)
