"""Takes the cache markers out of a hosted API's request, and puts back those that are safe."""

from collections.abc import Iterable
from typing import NamedTuple

from prefixwall.approvals.bodies import CACHE_MARKERS
from prefixwall.gateway.hosted.structure import api_objects
from prefixwall.http.bodies import Body


class Marker(NamedTuple):
    node: Body
    name: str
    value: object


def take_markers(body: Body, *more_names: str) -> list[Marker]:
    """Both providers' markers, since a relay may translate one into the other."""
    names = (*CACHE_MARKERS, *more_names)
    return [
        Marker(node, name, node.pop(name))
        for node in api_objects(body)
        for name in names
        if name in node
    ]


def without_markers(node: Body) -> Body:
    return {name: value for name, value in node.items() if name not in CACHE_MARKERS}


def markers_named(name: str, markers: Iterable[Marker]) -> list[Marker]:
    return [marker for marker in markers if marker.name == name and marker.value]


def restore_markers(markers: list[Marker], parts: list[object]) -> int:
    """Puts back those that lie within `parts`, and counts them."""
    inside = {id(node) for node in api_objects({"parts": parts if markers else []})}
    kept = [marker for marker in markers if id(marker.node) in inside]
    for marker in kept:
        marker.node[marker.name] = marker.value
    return len(kept)
