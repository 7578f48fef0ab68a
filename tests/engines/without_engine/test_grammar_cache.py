"""The cache behind both engines' grammars: its scopes and its bound."""

import contextlib
import functools
import re
from concurrent.futures import ThreadPoolExecutor

import cachetools
import pytest
import regex

from prefixwall.core.rule import one_off
from prefixwall.engines import grammars
from prefixwall.engines.grammars import ScopedTable, call_in
from prefixwall.engines.sglang.grammars import ScopedKey
from prefixwall.http.caller import Caller, current_caller

MEBIBYTE = 1 << 20


@pytest.fixture(autouse=True)
def _empty_cache(monkeypatch):
    empty = cachetools.LRUCache(grammars.BUDGET_BYTES, grammars._kept.getsizeof)
    monkeypatch.setattr(grammars, "_kept", empty)


@pytest.fixture
def install(monkeypatch):
    """Whatever `install` replaces is put back after the test."""
    monkeypatch.setattr(ThreadPoolExecutor, "submit", ThreadPoolExecutor.submit)
    for module in (re, regex._main):
        for name, value in list(vars(module).items()):
            if type(value) is dict:
                monkeypatch.setattr(module, name, value)
    return grammars.install.__wrapped__


@pytest.mark.parametrize("module", [re, regex])
@pytest.mark.parametrize("is_installed", [False, True])
def test_a_pattern_that_a_pool_compiles_is_kept_for_its_scope(install, module, is_installed):
    if is_installed:
        install()
    with ThreadPoolExecutor(1) as pool:
        first, again, other = (
            call_in(scope, pool.submit, module.compile, "se[c]ret").result() for scope in "aab"
        )

    assert again is first
    assert (other is first) != is_installed


@pytest.mark.parametrize("module", [re, regex])
def test_patterns_work_past_the_modules_own_limit_and_outside_any_scope(install, module):
    install()

    assert all(call_in("a", module.fullmatch, f"x{{{n}}}", "x" * n) for n in range(1200))
    assert module.compile("common") is module.compile("common")


def test_a_memoized_function_follows_the_caller_and_keeps_nothing_without_one():
    function = grammars.scoped(functools.cache(lambda schema: object()))
    ann, bob = (Caller(name, one_off()) for name in ("ann", "bob"))

    def result_for(caller):
        token = current_caller.set(caller)
        result = function("schema")
        current_caller.reset(token)
        return result

    results = [result_for(caller) for caller in (ann, ann, bob, None, None)]

    assert [results.index(each) for each in results] == [0, 0, 2, 3, 4]


def test_one_scope_cannot_push_out_another():
    table = ScopedTable(MEBIBYTE)
    call_in("quiet", table.update, kept=1)

    for number in range(2000):
        call_in("busy", table.update, {number: 1})
        assert call_in("busy", table.get, number)

    assert call_in("busy", len, table) <= 128
    assert call_in("quiet", table.get, "kept")


def test_many_scopes_share_one_budget_and_the_idlest_go():
    table, scopes = ScopedTable(MEBIBYTE), list(map(str, range(2000)))

    for scope in scopes:
        call_in(scope, table.update, kept=1)
        assert call_in("0", table.get, "kept")

    holders = {scope for scope, _ in grammars._kept}
    assert 400 < len(holders) <= grammars.BUDGET_BYTES // MEBIBYTE
    assert holders == {"0", *scopes[1 - len(holders) :]}


def test_an_sglang_key_does_not_show_its_scope():
    key = ScopedKey(("json", "{}"))
    key.scope = "secret"

    assert repr(key) == repr(("json", "{}"))


@pytest.mark.parametrize("source", ['{"const": 1}', '{"$ref": "#/nowhere"}'])
def test_a_compiler_is_charged_for_its_sources_and_starts_again_when_full(monkeypatch, source):
    from xgrammar import GrammarCompiler, TokenizerInfo

    monkeypatch.setattr(grammars, "_SHARE_BYTES", MEBIBYTE)
    compiler, sizes = grammars.ScopedCompiler(GrammarCompiler(TokenizerInfo(["a", "1"]))), []

    for padding in range(100_000, 100_020):
        with contextlib.suppress(RuntimeError):
            call_in("a", compiler.compile_json_schema, source + " " * padding)
        sizes.append(grammars._kept.currsize)

    assert MEBIBYTE < max(sizes) < 1.5 * MEBIBYTE
    assert sizes != sorted(sizes)
