"""Turns records into requests, and keeps what there is to say about how it read them."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from prefixwall.core.rule import Action, Sharing
from prefixwall.replay.requests import Prompt, Request, Sender
from prefixwall.replay.traces import names
from prefixwall.replay.traces.bodies import (
    Body,
    NoRequestError,
    find_body,
    model_of,
    passed_over,
    refuse_unserved,
)
from prefixwall.replay.traces.hashes import blocks_of, hash_prompt
from prefixwall.replay.traces.lists import inner_records
from prefixwall.replay.traces.model import (
    RecordError,
    UnservedError,
    counted,
    is_null,
    plain_name,
    with_counts,
)
from prefixwall.replay.traces.odd_records import OddRecords
from prefixwall.replay.traces.otlp import EXPORT_FIELDS, spans_of
from prefixwall.replay.traces.rendering import Draft, Renderer
from prefixwall.replay.traces.scopes import WRAPPER, Layout, Scope, scopes_of
from prefixwall.replay.traces.senders import NO_FIELD, Senders
from prefixwall.replay.traces.times import Times

_MOST_NAMES_KEPT = 100
_TRUNCATED = (
    "(litellm_truncated",
    "...truncated by litellm",
    "...[truncated]",
    "<truncated due to",
)
_NO_PARENT = ("-1", "None")


class Pending(NamedTuple):
    """A request whose text has yet to be tokenised."""

    sender: Sender
    draft: Draft
    seconds: float | None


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
        self.needs_tenant = not infer_sessions and tenant_field != NO_FIELD
        self._renderer = Renderer(model, block_size)
        self._senders = Senders(tenant_field, user_field, infer_sessions)
        self._times = Times(time_field, time_unit)
        self._prompt_fields, self._passed_over = Counter[str](), Counter[str]()
        self._skipped = Counter[str]()
        self.odd = OddRecords()
        self._models: set[str] = set()
        # The paths of the lists that were streamed out of large wrappers.
        self.streamed_lists: set[str] = set()
        self.files = self._truncated = self._continued = self._conversations = 0

    def fields(self) -> dict[str, dict[str, int]]:
        """Each field that was taken, and in how many records."""
        return {
            "tenant": dict(self._senders.taken),
            "time": dict(self._times.taken),
            "prompt": dict(self._prompt_fields),
        }

    def notes(self) -> list[str]:
        return [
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
            found = find_body(scopes_of(dict(body)), None, is_row=False)
        except UnservedError:
            raise RecordError("the prompt is empty") from None
        return list(self._renderer.finish(self._drafts(found)))

    def decode(self, tokens: Sequence[int]) -> str:
        return self._renderer.decode(tokens)

    def is_header(self, columns: Sequence[str]) -> bool:
        """Whether rows under these names can be read. Raises `RecordError` if a name repeats."""
        layout, plain = Layout("", columns, False), set(map(plain_name, columns))

        def has(field: str) -> bool:
            return not plain.isdisjoint((plain_name(field), plain_name(field.partition(".")[0])))

        prompts = layout.among(
            (names.HASHES, *names.CONVERSATIONS, *names.PROMPTS, *names.PROMPT_COLUMNS)
        )
        has_prompt = has(self.prompt_field) if self.prompt_field else prompts or layout.wrappers
        may_hold_tenant = (layout.wrappers or layout.annexes) and sum(map(bool, columns)) > 1
        senders = layout.senders or layout.among(("parentchatid", *names.CONVERSATIONS))
        has_tenant = has(self.tenant_field) if self.tenant_field else senders
        if not (has_prompt and (has_tenant or may_hold_tenant or not self.needs_tenant)):
            return False
        for column in (*prompts, *(field.key for field in (*layout.senders, *layout.times))):
            if columns.count(column) > 1:
                raise RecordError(f'two columns are called "{column}". Rename one')
        return True

    def requests_of(
        self, record: object, is_row: bool, outer: Sequence[Scope] = ()
    ) -> Sequence[Request | Pending]:
        if not isinstance(record, dict):
            raise RecordError("not a JSON object. Write one request on each line")
        if not EXPORT_FIELDS.isdisjoint(record):
            return self._of_export(record, outer)
        scopes = scopes_of(record)
        scopes += outer
        for scope in scopes:
            if (
                (key := scope.layout.hashes)
                and not is_null(scope.values[key])
                and not self.prompt_field
            ):
                return (self._of_hashes(scopes, scope, key),)
        try:
            refuse_unserved(scopes)
            return self._of_text(scopes, find_body(scopes, self.prompt_field, is_row))
        except (NoRequestError, UnservedError) as error:
            may_wrap = not (outer or scopes[0].layout.is_litellm or scopes[0].layout.prompts)
            if may_wrap and (listed := inner_records(record)) is not None:
                return self._of_list(listed, record)
            if isinstance(error, NoRequestError):
                raise
            self._skipped[str(error)] += 1
            return ()

    def finish(self, waiting: Sequence[Request | Pending]) -> Iterator[Request]:
        prompts = self._renderer.finish([one.draft for one in waiting if isinstance(one, Pending)])
        for one in waiting:
            yield (
                Request(one.sender, next(prompts), one.seconds) if isinstance(one, Pending) else one
            )

    def check_whole(self) -> None:
        """What can only be said once every record has been read."""
        if self._skipped and not self._prompt_fields:
            raise RecordError("holds no requests. " + " ".join(self._skip_notes()).rstrip("."))
        self._times.check_named_field()
        self._senders.check_user_field()

    def _of_list(self, items: list[Any], wrapper: dict[str, Any]) -> list[Request | Pending]:
        """What the wrapper says, such as a tenant, holds for each item that does not say it."""
        outer = [scopes_of(wrapper, WRAPPER)[0]._replace(may_hold_request=False)]
        requests: list[Request | Pending] = []
        for number, item in enumerate(items, 1):
            try:
                requests += self.requests_of(item, False, outer)
            except RecordError as error:
                self.odd.skip(error, f"item {number} of its list")
        return requests

    def _of_export(self, export: dict[str, Any], outer: Sequence[Scope]) -> list[Request | Pending]:
        requests: list[Request | Pending] = []
        if "resourceSpans" not in export:
            self._skipped["they are OTLP metrics or logs, and only spans are read"] += 1
        for number, span in enumerate(spans_of(export), 1):
            if reason := span.reason_to_skip(is_prompt_named=bool(self.prompt_field)):
                self._skipped[reason] += 1
                continue
            resource = scopes_of(span.resource, "resource.attributes.")[0]
            try:
                requests += self.requests_of(span.record, False, [resource, *outer])
            except RecordError as error:
                self.odd.skip(error, f"span {number}")
        return requests

    def _of_hashes(self, scopes: list[Scope], scope: Scope, key: str) -> Request:
        self._prompt_fields[scope.layout.path + key] += 1
        keys = scope.layout.keys
        # Qwen Bailian links each turn to the one before, names no users, and counts in seconds.
        is_linked = "parentchatid" in keys and "chatid" in keys
        tenant, user = self._senders.find(scopes, optional=is_linked)
        sender = (
            _traced_sender(scope, tenant, user)
            if "sharing" in keys or "namespace" in keys
            else Sender(tenant, user)
        )
        prompt = hash_prompt(scope, scope.values[key], is_linked)
        if model := model_of([scope]):
            prompt = prompt._replace(model=model)
        self._count_model(model)
        if not is_linked:
            return Request(sender, prompt, self._times.find(scopes))
        if tenant is None and not self.infer_sessions:
            self._senders.count_session()
        turn, parent = (
            str(scope.get(name)).removesuffix(".0") for name in ("chatid", "parentchatid")
        )
        seconds = self._times.find(scopes, "s")
        return Request(sender, prompt, seconds, turn, None if parent in _NO_PARENT else parent)

    def _of_text(self, scopes: list[Scope], body: Body) -> list[Pending]:
        tenant, user = self._senders.find(scopes, optional=body.is_conversation)
        if tenant is None and not self.infer_sessions:
            # ShareGPT names no users, so each chat is a tenant.
            self._conversations += 1
            self._senders.count_session()
            tenant = str(scopes[0].get("id") or f"conversation {self._conversations}")
        salts = (scope.get("cachesalt") for scope in (body.scope, *scopes))
        sender = Sender(tenant, user, str(next(filter(None, salts), "")))
        seconds, drafts = self._times.find(scopes), self._drafts(body)
        self._prompt_fields.update(body.labels)
        if len(self._passed_over) < _MOST_NAMES_KEPT:
            self._passed_over.update(passed_over(scopes, body))
        self._count_model(body.model)
        self._continued += bool(body.scope.get("previousresponseid"))
        self._truncated += any(_is_truncated(draft.source) for draft in drafts)
        return [Pending(sender, draft, seconds) for draft in drafts]

    def _count_model(self, model: str) -> None:
        if len(self._models) < _MOST_NAMES_KEPT:
            self._models.add(model)

    def _drafts(self, body: Body) -> list[Draft]:
        cache_key = body.scope.get("promptcachekey")
        return [self._renderer.draft(one, body.model, cache_key) for one in body.contents]

    def _prompt_notes(self) -> Iterator[str]:
        if self._prompt_fields:
            yield f"Prompt: {with_counts(self._prompt_fields)}."
        if self._passed_over:
            yield (
                f"Passed over for the prompt: {with_counts(self._passed_over)}. Choose with "
                "--prompt-field, and call system text system_prompt."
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
                f"The earlier turns of {counted(self._continued)} with a previous_response_id are "
                "not in the log, so their reuse is missing."
            )

    def _skip_notes(self) -> Iterator[str]:
        for reason, count in self._skipped.most_common():
            yield f"Skipped {counted(count)}: {reason}."


def _traced_sender(scope: Scope, tenant: str | None, user: str) -> Sender:
    namespace = str(scope.get("namespace") or "")
    level = str(scope.get("sharing") or "").lower()
    is_guest = (
        str(scope.get("guest")).lower() == "true"
        if "guest" in scope.layout.keys
        else level == Sharing.READ
    )
    if level in (Action.PUBLISH, Action.UNPUBLISH):
        return Sender(tenant, user, "", namespace, Sharing.READ, Action(level), is_guest=is_guest)
    try:
        sender = Sender(
            tenant, user, "", namespace, Sharing(level) if level else None, is_guest=is_guest
        )
    except ValueError:
        raise RecordError('"sharing" must be "full", "read" or "none"') from None
    if not (common := str(scope.get("common") or "")):
        return sender
    # A common stretch is a named user's preamble, or else an entry for the tenant.
    if (blocks := blocks_of(scope, "common") or 0) == blocks_of(scope, "preamble"):
        return sender._replace(common=common, user=namespace)
    return sender._replace(common=common, tenant_blocks=blocks)


def _is_truncated(source: str | bytes) -> bool:
    return (
        isinstance(source, str) and "truncated" in source and any(m in source for m in _TRUNCATED)
    )
