"""Knows whose each stored response is, so that `forget` can delete it. No engine ever does.

vLLM and SGLang keep them alike, in dicts of the object that serves /v1/responses. An id cannot
tell: its MAC is under an identity that changes with each end user and rotation.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from prefixwall.http.caller import current_caller

# Responses, the conversations before them, and the events of background streams.
_STORES = ("response_store", "msg_store", "event_store")


class _Store(dict[str, Any]):
    ids_by_name: dict[str, set[str]]

    def __setitem__(self, id: str, value: Any) -> None:
        if caller := current_caller.get():
            self.ids_by_name[caller.name].add(id)
        super().__setitem__(id, value)


class ResponseStore:
    def __init__(self, root: Any) -> None:
        """`root` is the engine's application, before it serves. It may lack the route."""
        self._serving = getattr(getattr(root, "state", None), "openai_serving_responses", None)
        self._ids = defaultdict[str, set[str]](set)
        self._stores: list[_Store] = []
        for name in _STORES:
            if isinstance(stock := getattr(self._serving, name, None), dict):
                self._stores.append(store := _Store(stock))
                store.ids_by_name = self._ids
                setattr(self._serving, name, store)
        is_known = self._serving is None or all(
            isinstance(getattr(self._serving, name, None), _Store) for name in _STORES[:2]
        )
        self.fault = "" if is_known else "PrefixWall does not know this engine's response store"

    def forget(self, names: Iterable[str]) -> tuple[int, int]:
        """How many it has deleted, and how many still run in the background and will be stored."""
        deleted = running = 0
        for name in names:
            for id in self._ids.pop(name, ()):
                is_stored = any([store.pop(id, None) is not None for store in self._stores])  # noqa: C419
                if id in getattr(self._serving, "background_tasks", ()):
                    self._ids[name].add(id)
                    running += 1
                else:
                    deleted += is_stored
        return deleted, running
