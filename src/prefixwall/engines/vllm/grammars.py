"""Scopes what vLLM's grammar backends and its checks of tool schemas keep."""

import contextlib
import copy
import functools
import importlib
from collections.abc import Callable
from typing import Any

from prefixwall.engines import grammars

# Neither library tells a size. These leave a scope about as many entries as vLLM keeps in all.
_OUTLINES_INDEX_BYTES = 1 << 20
_ENFORCER_ENTRY_BYTES = 256 << 10
# Functions of these modules are memoized on tools and schemas, in the API process.
_MEMOIZING_MODULES = (
    "vllm.parser.response_template_grammar",
    "mistral_common.guidance.grammar_factory",
)


def _set_up_outlines(stock: Callable[..., None], backend: Any) -> None:
    stock(backend)
    backend.cache = grammars.ScopedTable(_OUTLINES_INDEX_BYTES)


def _set_up_xgrammar(stock: Callable[..., None], backend: Any) -> None:
    stock(backend)
    grammars.scope_compilers(backend)


def _compile_guidance(stock: Callable[..., Any], backend: Any, *args: Any, **kwargs: Any) -> Any:
    """It has no cache, but parks each grammar on itself, where another thread could pick it up."""
    return stock(copy.copy(backend), *args, **kwargs)


def _set_up_enforcer(stock: Callable[..., None], backend: Any) -> None:
    stock(backend)
    parser = importlib.import_module("lmformatenforcer").JsonSchemaParser
    parser._Context.regex_parser_cache = grammars.ScopedTable(_ENFORCER_ENTRY_BYTES)
    # Keyed on the lengths that a schema allows a string.
    strings = backend.tokenizer_data.tokenizer_tree.json_freetext_tokens
    strings.allowlist_cache = grammars.ScopedTable(_ENFORCER_ENTRY_BYTES)


def _compile_enforcer(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """It fills its caches token by token, on the scheduler's thread."""
    grammar = stock(*args, **kwargs)
    enforcer = grammar.token_enforcer
    enforcer.get_allowed_tokens = functools.partial(
        grammars.call_in, grammars.current_scope(), enforcer.get_allowed_tokens
    )
    return grammar


# By module, class and method. Each is called with the stock method first.
_HOOKS: dict[tuple[str, str, str], Callable[..., Any]] = {
    ("xgrammar", "XgrammarBackend", "__post_init__"): _set_up_xgrammar,
    ("guidance", "GuidanceBackend", "compile_grammar"): _compile_guidance,
    ("outlines", "OutlinesBackend", "__post_init__"): _set_up_outlines,
    ("lm_format_enforcer", "LMFormatEnforcerBackend", "__post_init__"): _set_up_enforcer,
    ("lm_format_enforcer", "LMFormatEnforcerBackend", "compile_grammar"): _compile_enforcer,
}


def install() -> None:
    """What a release does not have, it cannot use, so a missing module is no fault."""
    grammars.install()
    for (name, class_name, method), hook in _HOOKS.items():
        with contextlib.suppress(ModuleNotFoundError):
            module = importlib.import_module(f"vllm.v1.structured_output.backend_{name}")
            backend = getattr(module, class_name)
            setattr(backend, method, _around(getattr(backend, method), hook))
    for name in _MEMOIZING_MODULES:
        with contextlib.suppress(ModuleNotFoundError):
            module = importlib.import_module(name)
            for key, member in list(vars(module).items()):
                if hasattr(type(member), "cache_info"):
                    setattr(module, key, grammars.scoped(member))


def _around(stock: Callable[..., Any], hook: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: hook(stock, *args, **kwargs)
