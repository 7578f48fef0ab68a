"""LoRA adapters on SGLang: each caller finds only those that it may use."""

import hashlib
from collections.abc import Awaitable, Callable
from typing import Any

from prefixwall.engines.sglang.identities import Identities
from prefixwall.engines.weights import Weights
from prefixwall.http.caller import may_use


async def resolve(stock: Callable[..., Awaitable[None]], manager: Any, request: Any) -> None:
    """Every route passes here. SGLang's own errors list all adapters, or give a path."""
    names = request.lora_path if isinstance(request.lora_path, list) else [request.lora_path]
    for name in filter(None, names):
        if not (isinstance(name, str) and may_use(name) and name in manager.lora_ref_cache):
            raise ValueError("No adapter has that name.")
    try:
        await stock(manager, request)
    except ValueError:
        raise ValueError("The adapters could not be loaded, or are too many at once.") from None


def known_names(stock: Callable[[Any], set[str]], serving: Any) -> set[str]:
    """The Responses route answers 404 for any other."""
    return {serving.tokenizer_manager.served_model_name, *filter(may_use, stock(serving))}


def names_in(args: Any) -> list[str]:
    """The adapters on a command line. Each is NAME=PATH, a bare path, or JSON."""
    given = args.lora_paths or ()
    return [a["lora_name"] if isinstance(a, dict) else a.partition("=")[0] for a in given]


async def of_these_weights(identities: Identities, weights: Weights) -> Identities:
    """Each load while serving has its own id in SGLang's keys. One at start-up has the same id as
    before the restart, and a storage tier may still hold its blocks."""
    version = (await weights.version()).encode()

    def mixed(identity: bytes) -> bytes:
        return hashlib.sha256(version + identity).digest()

    starts = tuple((start, mixed(identity)) for start, identity in identities.starts)
    return identities._replace(salt=mixed(identities.salt.encode()).hex(), starts=starts)
