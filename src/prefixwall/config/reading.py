"""Reads prefixwall.toml. Every refusal names the file, the key and the remedy."""

import difflib
import re
import signal
import sys
import tomllib
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from prefixwall.config.schema import Config
from prefixwall.errors import PrefixWallError

MAX_CONFIG_BYTES = 16 * 2**20

# Top-level keys that release 0.1 knew, with the reason that each does nothing.
_REMOVED_KEYS = {
    "quorum": "it belonged to a policy that has been removed",
    "votes_per_branch": "it belonged to a policy that has been removed",
    "shadow": "its metrics answered guesses. Use shadow_trace and `prefixwall replay` instead",
}
_REMOVED_POLICY = (
    'this policy has been removed, since a few accounts could confirm a guess. Write "isolate", '
    "and approve common prompts as CHANGELOG.md says"
)


def read_config_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise PrefixWallError(f"{path}: larger than the 16 MiB that a config may have.")
        return path.read_text("utf-8-sig")
    except FileNotFoundError:
        raise PrefixWallError(
            f"{path}: no such file. If it was deleted, restore it. Otherwise name another with "
            "--config, or start a new one with `prefixwall init`."
        ) from None
    except OSError as error:
        raise PrefixWallError(f"{path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise PrefixWallError(f"{path}: not UTF-8 text. Save it as UTF-8.") from None


def is_open_for_writing(path: Path) -> bool:
    """Linux tells only the file's owner and root. NFS may say True of any file."""
    if sys.platform != "linux":
        return False
    import fcntl

    try:
        with path.open("rb") as file:
            # A writer that comes while we hold the lease sends a signal. This one is ignored.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            # The kernel grants a read lease only while no process has the file open for writing.
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def parse_config(text: str, path: Path) -> Config:
    try:
        return validate_config(tomllib.loads(text), path, text)
    except tomllib.TOMLDecodeError as error:
        raise PrefixWallError(f"{path}: not valid TOML: {error}. Correct that line.") from None


def validate_config(values: dict[str, Any], path: Path, text: str = "") -> Config:
    """Names every problem at once. With the file's `text`, a top-level key's line is given too."""
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        found = sorted((_line_of(each, text), _explain(each)) for each in error.errors())
        problems = [f"{path}{f', line {line}' if line else ''}: {why}." for line, why in found]
        raise PrefixWallError("\n".join(problems)) from None


def validate_values(values: dict[str, Any]) -> Config:
    """For values that are not from the file, but must follow its rules."""
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        raise PrefixWallError(f"{_explain(error.errors()[0])}.") from None


def load_config(path: Path) -> Config:
    return parse_config(read_config_text(path), path)


def _line_of(details: ErrorDetails, text: str) -> int:
    """0 unless it is about a top-level key. Those come first, so the first match is the one."""
    if len(details["loc"]) != 1:
        return 0
    key = re.escape(str(details["loc"][0]))
    match = re.search(rf"""^[ \t]*["']?{key}["']?[ \t]*=""", text, re.MULTILINE)
    return text.count("\n", 0, match.start()) + 1 if match else 0


def _explain(details: ErrorDetails) -> str:
    parts = [part for part in details["loc"] if isinstance(part, str) and part != "[key]"]
    key = ".".join(parts)
    if key in _REMOVED_KEYS:
        return f"{key}: delete this line: {_REMOVED_KEYS[key]}"
    if key == "policy" and str(details["input"]).strip().lower() == "quorum":
        return f'policy = "quorum": {_REMOVED_POLICY}'
    if details["type"] == "extra_forbidden":
        return f"{key}: unknown key. {_suggest(parts)}"
    if details["type"] == "tuple_type" or details["type"] == "frozen_set_type":
        return f'{key}: not a list. Write it in brackets: {parts[-1]} = ["..."]'
    problem = details["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return f"{key}: {problem}" if key else problem


def _suggest(parts: list[str]) -> str:
    *tables, key = parts
    known = _keys_of(tables)
    if tables and key in Config.model_fields:
        return "Move it above the first [table] of the file"
    if close := difflib.get_close_matches(key.lower(), known, n=1):
        return f"Rename it to {close[0]}, or remove it"
    return f"Remove it; the keys here are {', '.join(known)}"


def _keys_of(tables: list[str]) -> list[str]:
    model: type[BaseModel] = Config
    for table in tables:
        if field := model.model_fields.get(table):
            kinds: tuple[Any, ...] = (field.annotation, *get_args(field.annotation))
            models = (k for k in kinds if isinstance(k, type) and issubclass(k, BaseModel))
            model = next(models, model)
    return list(model.model_fields)
