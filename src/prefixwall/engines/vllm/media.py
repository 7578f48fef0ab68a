"""Scopes vLLM's names for images, audio, video and embeddings to the cache scope that sent them.

vLLM uses one name as the key in its processor, encoder and prefix caches, and a client may choose
that name (`uuid`). Hashing it with the cache scope keeps a tenant from reaching another's media.
It also means that blocks with media are never shared.
"""

import contextvars
import functools
from collections.abc import Callable
from typing import Any

from prefixwall.engines.scoped_names import scoped_name


def scope_media(renderer: Any) -> None:
    _scope_hashes()
    for executor in (renderer._mm_executor, renderer._executor):
        executor.submit = _with_context(executor.submit)


def _with_context(submit: Callable[..., Any]) -> Callable[..., Any]:
    def submit_with_context(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return submit(contextvars.copy_context().run, function, *args, **kwargs)

    return submit_with_context


@functools.cache
def _scope_hashes() -> None:
    from vllm.multimodal.hasher import MultiModalHasher
    from vllm.multimodal.processing.inputs import ProcessorInputs

    stock_names, stock_hash = ProcessorInputs.get_mm_hashes, MultiModalHasher.hash_kwargs

    def get_mm_hashes(inputs: Any, *args: Any, **kwargs: Any) -> dict[str, list[str]]:
        return {
            modality: [*map(scoped_name, names)]
            for modality, names in stock_names(inputs, *args, **kwargs).items()
        }

    def hash_kwargs(*args: Any, **kwargs: Any) -> str:
        """Embeddings that come with other media are named by this alone."""
        return scoped_name(stock_hash(*args, **kwargs))

    ProcessorInputs.get_mm_hashes = get_mm_hashes
    MultiModalHasher.hash_kwargs = staticmethod(hash_kwargs)
