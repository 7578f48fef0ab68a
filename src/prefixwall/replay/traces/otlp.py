"""Flattens OTLP's JSON, as the OpenTelemetry Collector writes it, into a record for each span."""

from typing import Any

from prefixwall.replay.traces.model import Record, RecordError

# What the wrong type in any place raises.
_WRONG_TYPE = (AttributeError, KeyError, TypeError, ValueError, OverflowError)
_NOT_OTLP = "not as OTLP defines an export"


def spans_of(export: Record) -> list[Record | RecordError]:
    """An odd span gives an error in place of its record, and so loses no neighbour."""
    spans: list[Record | RecordError] = []
    try:
        for each in export["resourceSpans"] or ():
            resource = _object((each.get("resource") or {}).get("attributes"))
            for scope in each.get("scopeSpans") or ():
                spans += (_record(span, resource) for span in scope.get("spans") or ())
    except _WRONG_TYPE:
        raise RecordError(_NOT_OTLP) from None
    return spans


def _record(span: Any, resource: Record) -> Record | RecordError:
    try:
        return {
            "spanId": span.get("spanId"),
            # Zero stands for a time that was not set.
            "startTimeUnixNano": int(span.get("startTimeUnixNano") or 0) or None,
            "status": span.get("status"),
            "attributes": _object(span.get("attributes")),
            "resource": {"attributes": resource},
        }
    except _WRONG_TYPE:
        return RecordError(_NOT_OTLP)


def _object(pairs: Any) -> Record:
    return {str(pair["key"]): _plain(pair.get("value") or {}) for pair in pairs or ()}


def _plain(value: Record) -> Any:
    """A value has one field, which is named after its type."""
    if items := value.get("arrayValue"):
        return [_plain(item) for item in items.get("values") or ()]
    if pairs := value.get("kvlistValue"):
        return _object(pairs.get("values"))
    return next((one for one in value.values() if one is not None), None)
