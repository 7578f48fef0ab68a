"""Keeps what is compiled from a request's schemas, tools and patterns within its cache scope.

A grammar that has been compiled before is ready sooner, and so is each tool in it. So every scope
has compilers and tables of its own, and all of them share one budget of memory.
"""

import functools
import importlib
import re
import sys
import threading
from collections import UserDict
from collections.abc import Callable, Hashable, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

import cachetools

BUDGET_BYTES = 512 << 20
# A compiler or table that outgrows this starts again, so one scope cannot push out all others.
_SHARE_BYTES = BUDGET_BYTES // 4
_EMPTY_BYTES = 16 << 10
# Python cannot measure a compiled pattern, so a table's entry is charged by the length of its key.
_BYTES_PER_CHARACTER = 32

_scope: ContextVar[str | None] = ContextVar("prefixwall_grammar_scope", default=None)
# From (scope, owner) to (compiler or table, bytes).
_kept = cachetools.LRUCache[Any, tuple[Any, int]](BUDGET_BYTES, getsizeof=lambda entry: entry[1])
_lock = threading.RLock()


def current_scope() -> str | None:
    if (scope := _scope.get()) is not None:
        return scope
    # Only an API process has this module, and an engine's process must not load it.
    callers = getattr(sys.modules.get("prefixwall.http.caller"), "current_caller", None)
    caller = callers and callers.get()
    return scope_of(caller.holder, caller.requester.salt) if caller else None


def scope_of(holder: bytes, salt: str) -> str:
    return f"{holder.hex()} {salt}"


def forget(holder: bytes) -> None:
    """Drops what this process has compiled for any of a tenant's scopes."""
    start = scope_of(holder, "")
    with _lock:
        for key in [key for key in _kept if key[0].startswith(start)]:
            del _kept[key]


def call_in(scope: str | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = _scope.set(scope)
    try:
        return function(*args, **kwargs)
    finally:
        _scope.reset(token)


def _own(owner: Hashable, create: Callable[[], Any], to_fill: bool = False) -> Any:
    """The current scope's compiler or table. Outside any scope it is new each time."""
    if (scope := current_scope()) is None:
        return create()
    with _lock:
        entry = _kept.get((scope, owner))
        if entry is None or (to_fill and entry[1] > _SHARE_BYTES):
            entry = _kept[scope, owner] = create(), _EMPTY_BYTES
        return entry[0]


def _charge(owner: Hashable, added_bytes: int) -> None:
    key = current_scope(), owner
    with _lock:
        if entry := _kept.get(key):
            _kept[key] = entry[0], min(entry[1] + added_bytes, BUDGET_BYTES)


class ScopedTable(UserDict[Any, Any]):
    """Stands in for a library's cache. Code that serves no request uses `unscoped`, or nothing."""

    def __init__(self, entry_bytes: int = 1024, unscoped: MutableMapping[Any, Any] | None = None):
        self._name, self._entry_bytes, self._unscoped = object(), entry_bytes, unscoped

    def _table(self, to_fill: bool = False) -> Any:
        if self._unscoped is not None and current_scope() is None:
            return self._unscoped
        return _own(self._name, dict, to_fill)

    data = property(_table)

    # `re` and `regex` call these from any thread, and rely on a dict's own being atomic.
    pop = property(lambda self: self.data.pop)
    clear = property(lambda self: self.data.clear)
    keys = property(lambda self: self.data.keys)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._table(to_fill=True)[key] = value
        _charge(self._name, self._entry_bytes + _BYTES_PER_CHARACTER * len(repr(key)))


@functools.cache
def scoped(memoized: Any) -> Callable[..., Any]:
    """Takes the place of a function under `lru_cache`."""
    return cachetools.cached(ScopedTable())(memoized.__wrapped__)


class ScopedCompiler:
    """Stands in for an xgrammar compiler, which caches both whole grammars and single rules."""

    def __init__(self, stock: Any) -> None:
        # A compiler shows its vocabulary only through what it has compiled.
        vocabulary = stock.compile_regex("a").tokenizer_info
        self._create: Callable[[], Any] = functools.partial(stock.__class__, vocabulary)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if not name.startswith("compile_"):
            raise AttributeError(name)
        return functools.partial(self._compile, name)

    def _compile(self, name: str, *args: Any, **kwargs: Any) -> Any:
        compiler = _own(self, self._create, to_fill=True)
        before, compiled = compiler.get_cache_size_bytes(), None
        try:
            compiled = getattr(compiler, name)(*args, **kwargs)
        finally:
            # xgrammar also keeps each source, even one that fails, and does not count it.
            if (added := compiler.get_cache_size_bytes() - before) or compiled is None:
                _charge(self, added + 2 * len(repr((args, kwargs))))
        return compiled

    def clear_cache(self) -> None:
        with _lock:
            _kept.clear()


def scope_compilers(backend: Any, uncached: str = "") -> None:
    """Replaces each of a backend's compilers, except one that is known to keep nothing."""
    compiler_type = getattr(sys.modules.get("xgrammar"), "GrammarCompiler", ())
    for name, value in list(vars(backend).items()):
        if isinstance(value, compiler_type) and name != uncached:
            setattr(backend, name, ScopedCompiler(value))


@functools.cache
def install() -> None:
    """Scopes the caches of regular expressions, and lets a scope follow work to thread pools."""
    # Checks of schemas compile each `pattern`, and tool parsers compile the names of tools.
    for module in (re, sys.modules[importlib.import_module("regex").compile.__module__]):
        for name in ("_cache", "_cache2", "_named_args", "_locale_sensitive"):
            if (shared := getattr(module, name, None)) is not None:
                setattr(module, name, ScopedTable(unscoped=shared))

    stock_submit = ThreadPoolExecutor.submit

    def submit(executor: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return stock_submit(executor, call_in, current_scope(), function, *args, **kwargs)

    ThreadPoolExecutor.submit = submit  # type: ignore[method-assign]
