"""The parts of a hosted API's request that the provider compiles to a grammar.

Providers keep what they compile, whatever the cache markers say, and the next request with the
same grammar answers sooner. No field switches that off or gives it a key.
"""

from prefixwall.gateway.hosted.markers import without_markers
from prefixwall.gateway.hosted.structure import api_objects, objects_in
from prefixwall.http.bodies import Body


def grammar_sources(body: Body) -> list[Body]:
    """All that the request's grammar may be made from. Empty if it asks for none.

    Once there is a grammar, every tool counts, since Anthropic's cache is keyed on the whole set.
    """
    nodes = list(api_objects(body | {"tool_choice": None}))
    compiled = [
        node
        for node in nodes
        if node.get("strict") or node.get("type") in ("json_schema", "grammar")
    ]
    if not compiled:
        return []
    tools = [
        tool
        for node in nodes
        for tools in (node.get("tools"), node.get("functions"), [node.get("tool")])
        for tool in objects_in(tools)
    ]
    return [without_markers(node) for node in compiled + tools]
