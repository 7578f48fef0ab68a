"""Turns records into requests, and keeps what there is to say about how it read them."""

import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from prefixwall.replay.requests import Prompt, Request, Sender
from prefixwall.replay.traces import formats, hashes
from prefixwall.replay.traces.bodies import Body, NoRequestError, find_body, prompt_labels
from prefixwall.replay.traces.fields import (
    SHAPES_KEPT,
    Flat,
    Shape,
    at,
    decoded,
    first_filled,
    path_of,
)
from prefixwall.replay.traces.formats import FORMATS, PLAIN, Format
from prefixwall.replay.traces.lists import inner_records
from prefixwall.replay.traces.model import (
    Record,
    RecordError,
    UnservedError,
    counted,
    is_null,
    with_counts,
)
from prefixwall.replay.traces.odd_records import OddRecords
from prefixwall.replay.traces.otlp import spans_of
from prefixwall.replay.traces.recognition import (
    flattener,
    format_of,
    names_no_tenant,
    reason_to_skip,
)
from prefixwall.replay.traces.rendering import FIXED_DAY, Draft, Renderer
from prefixwall.replay.traces.senders import NO_FIELD, Senders
from prefixwall.replay.traces.times import Times

_MOST_NAMES_KEPT = 100
_ITEM = "item {} of its list"
_TRUNCATED = (
    "(litellm_truncated",
    "...truncated by litellm",
    "...[truncated]",
    "<truncated due to",
)
# Another tokenizer or template explains a smaller gap between our count and a record's.
_FAR_FEWER_SHARE, _FAR_FEWER_TOKENS = 2 / 3, 32


class Pending(NamedTuple):
    """A request whose text has yet to be tokenised."""

    sender: Sender
    draft: Draft
    seconds: float | None
    # 0 if its record states none.
    stated_tokens: int


class _TokenCounts:
    def __init__(self) -> None:
        self.records = self.stated = self.rendered = 0

    def add(self, stated: int, rendered: int) -> None:
        self.records += 1
        self.stated += stated
        self.rendered += rendered

    def __str__(self) -> str:
        return f"{self.rendered:,} of the {self.stated:,} stated in {counted(self.records)}"


class Reading:
    """The options for reading a trace, and what was made of it."""

    def __init__(
        self,
        model: str,
        block_size: int = 16,
        tenant_field: str | None = None,
        time_field: str | None = None,
        time_unit: str | None = None,
        prompt_field: str | None = None,
        infer_sessions: bool = False,
        user_field: str | None = None,
    ) -> None:
        self.model, self.infer_sessions = model, infer_sessions
        self.tenant_field, self.prompt_field = tenant_field, prompt_field
        self._flatten = flattener(tenant_field, time_field, prompt_field, user_field).flatten
        self._renderer = Renderer(model, block_size)
        self._senders = Senders(tenant_field, user_field, infer_sessions)
        self._times = Times(time_field, time_unit)
        self._formats, self._skipped = Counter[str](), Counter[str]()
        self._prompt_fields, self._passed_over = Counter[str](), Counter[str]()
        self._compared, self._far_fewer = _TokenCounts(), _TokenCounts()
        self._models: set[str] = set()
        self.odd = OddRecords()
        # The paths of the lists that were streamed out of large wrappers.
        self.streamed_lists: set[str] = set()
        self.files = self._truncated = self._continued = self._conversations = 0

    def notes(self) -> list[str]:
        return [
            *([f"Format: {with_counts(self._formats)}."] if self._formats else []),
            *([f"Records: from {self.files:,} files."] if self.files > 1 else []),
            *(f'Records: only the list "{path}" was read.' for path in sorted(self.streamed_lists)),
            *self._senders.notes(),
            *self._times.notes(),
            *self._prompt_notes(),
            *self._renderer.notes(),
            *self._skip_notes(),
            *self.odd.notes(),
        ]

    def prompts(self, body: Mapping[str, Any]) -> list[Prompt]:
        """Of one request body from outside the trace. Raises `RecordError` if it has none."""
        try:
            found = find_body(self._flatten(dict(body)), PLAIN, None, is_row=False)
        except UnservedError:
            raise RecordError("the prompt is empty") from None
        return list(self._renderer.finish(self._drafts(found, FIXED_DAY.timestamp())))

    def decode(self, tokens: Sequence[int]) -> str:
        return self._renderer.decode(tokens)

    def is_header(self, columns: Sequence[str]) -> bool:
        """Whether rows under these names can be read. Raises `RecordError` if a name repeats."""
        shape = self._flatten(dict.fromkeys(columns)).shape
        prompts: list[str] = []
        tenants: list[str] = []
        for kind in FORMATS:
            labels, holders = prompt_labels(shape, kind, self.prompt_field, True)
            prompts += [*labels, *holders, *shape.find(kind.hashes)]
            senders = self._senders.fields(shape, kind, "")
            tenants += senders.tenants if self.tenant_field else senders.candidates
        if sum(map(bool, columns)) > 1:
            tenants += shape.holders(PLAIN.tenants + path_of(self.tenant_field or ""))
        # CloudWatch's Logs Insights has each whole record in that one column.
        tenants += {"@message"}.intersection(columns)
        is_optional = self.infer_sessions or self.tenant_field == NO_FIELD or names_no_tenant(shape)
        if not prompts or not (tenants or is_optional):
            return False
        times = self._times.fields(shape, ".", "").known
        for label in (*prompts, *tenants, *shape.find(PLAIN.systems), *(t.label for t in times)):
            if columns.count(label) > 1:
                raise RecordError(f'two columns are called "{label}". Rename one')
        return True

    def requests_of(self, record: object, is_row: bool) -> Sequence[Request | Pending]:
        if not isinstance(record, dict):
            raise RecordError("not a JSON object. Write one request on each line")
        if (spans := spans_of(record)) is not None:
            return self._of_items(spans, "span {}", {})
        flat = self._flatten(record)
        kind = format_of(flat, with_hashes=not self.prompt_field)
        if kind.hashes:
            return (self._of_hashes(flat, kind),)
        if kind.items:
            lists = (decoded(flat.values[label]) for label in flat.shape.find(kind.items))
            listed = next(one for one in lists if one and isinstance(one, list))
            return self._of_items(listed, _ITEM, record)
        try:
            if reason := reason_to_skip(flat, kind):
                raise UnservedError(reason)
            return self._of_text(flat, kind, find_body(flat, kind, self.prompt_field, is_row))
        except (NoRequestError, UnservedError) as error:
            is_request = prompt_labels(flat.shape, kind, None, is_row)[0]
            may_wrap = kind is PLAIN and not is_request and "wrapper" not in record
            if may_wrap and (items := inner_records(record)) is not None:
                return self._of_items(items, _ITEM, record)
            if isinstance(error, NoRequestError):
                raise
            self._skipped[str(error)] += 1
            return ()

    def finish(self, waiting: Sequence[Request | Pending]) -> Iterator[Request]:
        prompts = self._renderer.finish([one.draft for one in waiting if isinstance(one, Pending)])
        for one in waiting:
            if isinstance(one, Request):
                yield one
                continue
            prompt = next(prompts)
            if one.stated_tokens:
                self._compare(one.stated_tokens, prompt.tokens or 0)
            yield Request(one.sender, prompt, one.seconds)

    def check_whole(self) -> None:
        """What can only be said once every record has been read."""
        if self._skipped and not self._prompt_fields:
            raise RecordError("holds no requests. " + " ".join(self._skip_notes()).rstrip("."))
        self._times.check_named_field()
        self._senders.check_user_field()

    def _of_items(self, items: list[Any], place: str, wrapper: Record) -> list[Request | Pending]:
        """What the wrapper says, such as a tenant, holds for each item that does not say it."""
        requests: list[Request | Pending] = []
        for number, item in enumerate(items, 1):
            try:
                if isinstance(item, RecordError):
                    raise item
                inherits = wrapper and isinstance(item, dict)
                requests += self.requests_of(
                    item | {"wrapper": wrapper} if inherits else item, False
                )
            except RecordError as error:
                self.odd.skip(error, place.format(number))
        return requests

    def _of_hashes(self, flat: Flat, kind: Format) -> Request:
        values = flat.values
        ids, labels = _hash_labels(flat.shape, kind)
        label = first_filled(values, ids) or ids[0]
        details = {name: values[one] for one, name in labels if not is_null(values[one])}
        found = self._senders.find(flat, kind, "", kind.is_anonymous)
        sender = (
            hashes.traced_sender(details, found.tenant, found.user)
            if kind is formats.SHADOW_TRACE
            else Sender(found.tenant, found.user)
        )
        prompt = hashes.hash_prompt(details, values[label], kind is formats.BAILIAN)
        seconds = self._times.find(flat, kind.time_places, "", kind.time_unit)
        self._senders.count(found, values)
        self._prompt_fields[label] += 1
        self._count(kind, prompt.model)
        turns = hashes.linked_turns(details) if kind is formats.BAILIAN else ()
        return Request(sender, prompt, seconds, *turns)

    def _of_text(self, flat: Flat, kind: Format, body: Body) -> list[Pending]:
        found = self._senders.find(flat, kind, body.request, body.is_conversation)
        seconds = self._times.find(flat, kind.time_places, body.request, kind.time_unit)
        drafts = self._drafts(body, seconds)
        self._senders.count(found, flat.values)
        tenant = found.tenant
        if tenant is None and not self.infer_sessions:
            # ShareGPT names no users, so each chat is a tenant.
            self._conversations += 1
            own_id = first_filled(flat.values, flat.shape.find(at(".", "id")))
            tenant = str(flat.values[own_id]) if own_id else f"conversation {self._conversations}"
        self._prompt_fields.update(body.labels)
        if len(self._passed_over) < _MOST_NAMES_KEPT:
            self._passed_over.update(body.passed_over)
        self._count(kind, body.model)
        self._continued += "previousresponseid" in body.options or "cachedcontent" in body.options
        self._truncated += body.is_truncated or any(_is_truncated(one.source) for one in drafts)
        sender = Sender(tenant, found.user, str(body.options.get("cachesalt", "")))
        stated = body.input_tokens if len(drafts) == 1 else 0
        return [Pending(sender, draft, seconds, stated) for draft in drafts]

    def _count(self, kind: Format, model: str) -> None:
        self._formats[kind.name] += 1
        if len(self._models) < _MOST_NAMES_KEPT:
            self._models.add(model)

    def _drafts(self, body: Body, seconds: float | None) -> list[Draft]:
        key = body.options.get("promptcachekey")
        return [self._renderer.draft(one, body.model, key, seconds) for one in body.contents]

    def _compare(self, stated: int, rendered: int) -> None:
        self._compared.add(stated, rendered)
        if rendered < min(stated * _FAR_FEWER_SHARE, stated - _FAR_FEWER_TOKENS):
            self._far_fewer.add(stated, rendered)

    def _prompt_notes(self) -> Iterator[str]:
        if self._prompt_fields:
            yield f"Prompt: {with_counts(self._prompt_fields)}."
        if self._passed_over:
            yield (
                f"Passed over for the prompt: {with_counts(self._passed_over)}. Choose with "
                "--prompt-field, and call system text system_prompt."
            )
        if self._compared.records:
            yield f"Input tokens: we rendered {self._compared}."
        if self._far_fewer.records:
            yield (
                f"Warning: we see far fewer input tokens than the log states: {self._far_fewer}. "
                "The figures are of shorter prompts than were served. Check that the export has "
                "the system text and tools, and that --model is the model that served them. "
                "Images and files count as a few tokens here."
            )
        if len(self._models) > 1:
            many = " or more" * (len(self._models) == _MOST_NAMES_KEPT)
            yield f"The records name {len(self._models)} models{many}, which share no blocks."
        if self._truncated:
            yield (
                f"The logger truncated the prompts of {counted(self._truncated)}, so the figures "
                "are of shorter prompts than were served. In LiteLLM, raise "
                "MAX_STRING_LENGTH_PROMPT_IN_DB."
            )
        if self._continued:
            yield (
                f"The earlier turns of {counted(self._continued)} with a previous_response_id or "
                "cachedContent are not in the log, so their reuse is missing."
            )

    def _skip_notes(self) -> Iterator[str]:
        for reason, count in self._skipped.most_common():
            yield f"Skipped {counted(count)}: {reason}."


@functools.lru_cache(SHAPES_KEPT)
def _hash_labels(shape: Shape, kind: Format) -> tuple[list[str], list[tuple[str, str]]]:
    """Those of the hashes; and of the details, with their names, the likeliest last."""
    models = dict.fromkeys(shape.find(kind.models), "model")
    details = shape.find(at(".", hashes.DETAILS)) | models
    return list(shape.find(kind.hashes)), list(reversed(details.items()))


def _is_truncated(source: str | bytes) -> bool:
    return (
        isinstance(source, str) and "truncated" in source and any(m in source for m in _TRUNCATED)
    )
