"""Scopes SGLang's media caches, and switches off those that only save tokenizing."""

import pkgutil
from collections.abc import Callable
from typing import Any

from prefixwall.engines.word_cache import switch_off_word_cache


def _scoped(name: str) -> str:
    """A digest in SGLang's own form, which only the caller's cache scope can arrive at."""
    # By name, since schedulers install these hooks too, and must not load the API half.
    scoped_name = pkgutil.resolve_name("prefixwall.engines.scoped_names:scoped_name")
    return f"sha256:{scoped_name(name)}"


def _scope_artifact(stock: Callable[..., str], *args: Any, **kwargs: Any) -> str:
    return _scoped(stock(*args, **kwargs))


def _scope_items(stock: Callable[..., Any], manager: Any, request: Any, output: Any) -> Any:
    """An item's hash, pad values and key in the embedding cache follow from its fingerprint."""
    for item in output.mm_items:
        fingerprint, item.processor_fingerprint = item.processor_fingerprint, None
        item.bind_processor_fingerprint(_scoped(fingerprint or ""))
    if output.padded_input_ids is not None:
        output.padded_input_ids = output.build_padded_input_ids(output.input_ids, output.mm_items)
    return stock(manager, request, output)


def _render_anew(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return stock(*args, **kwargs | {"use_cache": False})


def _keep_no_segments(stock: Callable[..., Any], tokenizer: Any) -> None:
    """With no encoder of segments, SGLang tokenizes the whole prompt."""


def _keep_no_words(stock: Callable[..., Any], manager: Any) -> Any:
    switch_off_word_cache()
    return stock(manager)


_MANAGER, _OPENAI = "managers.tokenizer_manager.TokenizerManager", "entrypoints.openai"
HOOKS: dict[str, Callable[..., Any]] = {
    "multimodal.media_artifacts.base.MediaArtifactCacheMixin._artifact_key": _scope_artifact,
    f"{_MANAGER}._prepare_mm_features_for_dispatch": _scope_items,
    f"{_OPENAI}.serving_chat.OpenAIServingChat._render_and_encode_chat_template": _render_anew,
    f"{_OPENAI}.parallel_prompt_encode._segment_encoder_for": _keep_no_segments,
    f"{_MANAGER}.init_tokenizer_and_processor": _keep_no_words,
}
