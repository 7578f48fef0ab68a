"""Flattens OTLP's JSON, from the OpenTelemetry Collector or Tempo, into a record for each span."""

from collections.abc import Iterator
from typing import Any

from prefixwall.replay.traces.model import Record, RecordError, plain_name

# What the wrong type in any place raises.
_WRONG_TYPE = (AttributeError, KeyError, TypeError, ValueError, OverflowError)
_NOT_OTLP = "not as OTLP defines an export"
_OUTER_KEYS = frozenset({"resourceSpans", "resource_spans", "batches", "trace"})
_TEMPO_REPLY = frozenset({"trace", "metrics", "status", "message"})


def spans_of(export: Record) -> list[Record | RecordError] | None:
    """None if it is no such export. An odd span gives an error, and so loses no neighbour."""
    if export.keys().isdisjoint(_OUTER_KEYS):
        return None
    if export.keys() <= _TEMPO_REPLY and isinstance(trace := export.get("trace"), dict):
        export = trace
    match _fields(export):
        case {"resourcespans": resources} | {
            "batches": [{"scopeSpans": _} | {"instrumentationLibrarySpans": _}, *_] as resources
        }:
            try:
                return [span for each in resources or () for span in _spans(_fields(each))]
            except _WRONG_TYPE:
                raise RecordError(_NOT_OTLP) from None
    return None


def _spans(batch: Record) -> Iterator[Record | RecordError]:
    resource = _object((batch.get("resource") or {}).get("attributes"))
    for scope in batch.get("scopespans") or batch.get("instrumentationlibraryspans") or ():
        yield from (_record(span, resource) for span in scope.get("spans") or ())


def _fields(message: Record) -> Record:
    """Protobuf's JSON may spell a field `scopeSpans` or `scope_spans`."""
    return {plain_name(key): value for key, value in message.items()}


def _record(span: Any, resource: Record) -> Record | RecordError:
    try:
        span = _fields(span)
        return {
            "spanId": span.get("spanid"),
            # Zero stands for a time that was not set.
            "startTimeUnixNano": int(span.get("starttimeunixnano") or 0) or None,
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
    if items := value.get("arrayValue") or value.get("array_value"):
        return [_plain(item) for item in items.get("values") or ()]
    if pairs := value.get("kvlistValue") or value.get("kvlist_value"):
        return _object(pairs.get("values"))
    return next((one for one in value.values() if one is not None), None)
