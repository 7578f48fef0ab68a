"""Scopes SGLang's compiled grammars, its stop patterns and its checks of tool schemas.

SGLang has a cache of finished and failed grammars above its compilers. That one stays, with the
scope in its keys: all ranks must agree on each hit, and they fill and empty it in step.
"""

from collections.abc import Callable
from typing import Any

from prefixwall.engines import grammars


class ScopedKey(tuple[str, str]):
    """SGLang unpacks a key and quotes it in errors, so the scope shows only in comparisons."""

    # Outside any scope, an object that no other key has.
    scope: object

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ScopedKey) and self.scope == other.scope and self[:] == other[:]

    def __hash__(self) -> int:
        return hash((self.scope, *self))


def create_backend(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    grammars.install()
    if (backend := stock(*args, **kwargs)) is None:
        return None
    # With a reasoning parser, the backend that compiles is inside a wrapper.
    grammars.scope_compilers(getattr(backend, "grammar_backend", backend), "_framing_compiler")
    stock_key = backend.get_request_grammar_key

    def scoped_key(*args: Any, **kwargs: Any) -> ScopedKey:
        key = ScopedKey(stock_key(*args, **kwargs))
        key.scope = grammars.current_scope() or object()
        return key

    backend.get_request_grammar_key = scoped_key
    return backend


def _scope_of(request: Any) -> str | None:
    identities = getattr(request, "prefixwall", None)
    return grammars.scope_of(identities.owner.holder, identities.salt) if identities else None


def forget(scheduler: Any, holder: bytes) -> None:
    grammars.forget(holder)
    if backend := scheduler.grammar_manager.grammar_backend:
        start = grammars.scope_of(holder, "")
        for key in list(backend.cache):
            if str(getattr(key, "scope", "")).startswith(start):
                del backend.cache[key]
                backend.cache_size_bytes -= backend._cache_entry_bytes.pop(key, 0)


def process(stock: Callable[..., bool], manager: Any, req: Any) -> Any:
    return grammars.call_in(_scope_of(req), stock, manager, req)


def check_stops(stock: Callable[..., bool], request: Any, *args: Any, **kwargs: Any) -> Any:
    if not request.sampling_params.stop_regex_strs:
        return stock(request, *args, **kwargs)
    return grammars.call_in(_scope_of(request), stock, request, *args, **kwargs)


def start_api(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    grammars.install()
    stock(*args, **kwargs)


def memoize_by_scope(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return grammars.scoped(stock)(*args, **kwargs)


_TAGS = "function_call.response_template_structural_tag"
_MEMOIZED = (
    *(f"{_TAGS}._endings", f"{_TAGS}._spells_closer", f"{_TAGS}._holds_xml_arguments"),
    *(f"{_TAGS}._regex_compiles", f"{_TAGS}._json_compiles"),
    "function_call.qwen4_detector._compiles",
    "function_call.glm4_moe_detector._glm_cached_string_exclude",
    "constrained.inkling2_grammar.json_response_grammar",
)
HOOKS: dict[str, Callable[..., Any]] = {
    "constrained.base_grammar_backend.create_grammar_backend": create_backend,
    "constrained.grammar_manager.GrammarManager.process_req_with_grammar": process,
    "managers.req.Req._check_str_based_finish": check_stops,
    "managers.tokenizer_manager.TokenizerManager.__init__": start_api,
    **dict.fromkeys(_MEMOIZED, memoize_by_scope),
}
