"""Ids of things that a provider stores. On a shared account they could be another tenant's."""

from prefixwall.gateway.hosted.structure import api_objects, objects_in
from prefixwall.http.bodies import Body
from prefixwall.http.refusals import RefusedError

_TOP_LEVEL_REFERENCES = ("background", "conversation", "fallback_credit_token", "thread")
_REFERENCES_AT_ANY_DEPTH = frozenset(
    {
        "comparison_response_id",
        "container_id",
        "file_id",
        "file_ids",
        "previous_message_id",
        "previous_response_id",
        "skill_id",
        "tunnel_id",
        "vector_store_ids",
    }
)
# These may hold settings too, and are references only with an id.
_REFERENCES_IF_WITH_ID = frozenset({"audio", "container", "prompt", "voice"})
_INPUT_ITEM_LABELS = frozenset({"id", "type", "status", "role"})


def refuse_references(body: Body) -> None:
    for name in _TOP_LEVEL_REFERENCES:
        if body.get(name):
            raise _refusal(name)
    if isinstance(resumption := body.get("resumption"), dict) and resumption.get("token"):
        remedy = "Send the turn so far in messages, with resumption disabled."
        raise _refusal("resumption", "resumption.token", remedy)
    for node in api_objects(body):
        for name in _REFERENCES_AT_ANY_DEPTH.intersection(node):
            if node[name]:
                raise _refusal(name)
        for name in _REFERENCES_IF_WITH_ID.intersection(node):
            value = node[name]
            if value.get("id") if isinstance(value, dict) else name == "container" and value:
                raise _refusal(name)
    for item in objects_in(body.get("input")):
        if item.get("id") is None:
            continue
        if item.get("type") == "reasoning" and not item.get("encrypted_content"):
            raise _refusal(
                "input",
                "A reasoning item without encrypted_content",
                'Ask for it with include=["reasoning.encrypted_content"], or leave the item out.',
            )
        if item.get("type") == "item_reference" or item.keys() <= _INPUT_ITEM_LABELS:
            raise _refusal("input", "An item reference")


def drop_item_ids(body: Body) -> None:
    """Removes the ids of input items, so the provider reads their content and nothing stored."""
    for item in objects_in(body.get("input")):
        item.pop("id", None)


def _refusal(
    param: str, subject: str = "", remedy: str = "Send the content itself in the request."
) -> RefusedError:
    message = (
        f"{subject or param} relies on data that the provider stores, which is closed on an "
        f"upstream account that others use too. {remedy}"
    )
    return RefusedError(403, "stored_data_closed", message, param)
