"""What an entry's figures mean for the operator, and what a decision did, in sentences."""

from collections.abc import Iterator, Sequence

from prefixwall.approvals.entries import Change, Entry, Owner, Pin, State
from prefixwall.suggestions.display.dates import find_today
from prefixwall.suggestions.display.escaping import model_name, visible, visible_name

DATED = (
    "If the application writes the date there, nothing after it will match tomorrow. Move the "
    "date to the end of the prompt."
)
OWNERS = {
    Owner.REVIEW: "`prefixes approve` or `review`",
    Owner.PUBLISHER: "a publisher's key",
    Owner.APPLY: "`prefixes apply`",
    Owner.CONFIG: "a file under `publish`, on the servers whose config lists it",
}
_PINS = {Pin.HELD: "pinned", Pin.UNCONFIRMED: "pin unconfirmed", Pin.FAILED: "NOT PINNED"}

# Fewer senders than this can be one prober and its victim.
_FEW_SENDERS = 3
_MOST_IDS = 10
_LAST_CHARACTERS = 60


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def first_ids(ids: Sequence[str]) -> str:
    more = len(ids) - _MOST_IDS
    return ", ".join(ids[:_MOST_IDS]) + (f" and {more:,} more" * (more > 0))


def length(entry: Entry) -> str:
    return f"{'' if entry.is_measured else 'about '}{count(entry.tokens, 'token')}"


def limit(patterns: Sequence[str]) -> str:
    if not patterns:
        return "for every model and adapter"
    return f"only for {', '.join(map(visible_name, patterns))}"


def audience(tenant: str) -> str:
    return f"for tenant {visible_name(tenant)} alone" if tenant else "for everyone"


def shared(tenant: str) -> str:
    return f"shared among the users of {visible_name(tenant)}" if tenant else "public"


def remarks(entry: Entry) -> list[str]:
    """The few words that go beside its name."""
    found = [audience(entry.tenant)] if entry.tenant else []
    found += [f"by {entry.owner}"] if entry.owner else []
    found += [limit(entry.only)] if entry.only else []
    found += [_PINS[entry.pin]] if entry.pin else []
    found += [f"token entry of {model_name(entry.model)}"] if entry.is_token_entry else []
    return found + ["outdated tokenizer"] * entry.is_outdated


def pin(entry: Entry) -> str:
    if entry.pin is Pin.HELD:
        return "a running server holds it, and none says otherwise"
    if entry.pin is Pin.FAILED:
        return f"it has failed: {visible(entry.pin_fault)}"
    notes = ["no running server has confirmed it yet"]
    notes += ["A server pins only for its base model, and not for adapters"] * bool(entry.only)
    notes += ["An unlisted tenant's is computed after its first request"] * bool(entry.tenant)
    return ". ".join(notes)


def date_caution(entry: Entry) -> Iterator[str]:
    if (tokens := find_today(entry.text)) is not None:
        cut = f" Or leave it out with --tokens {tokens}." if tokens else ""
        yield f"its text holds today's date, from token {tokens}. {DATED}{cut}"


def cautions(entry: Entry) -> Iterator[str]:
    if entry.stopped:
        yield f"it has stopped matching: {visible(entry.stopped)}."
    elif entry.is_outdated:
        yield "the model now has another tokenizer, so no request matches this entry."
    if entry.state is State.DENIED:
        if entry.is_outdated:
            yield "until it is withdrawn, no file under `publish` is public. Deny its text again."
        return
    if entry.denial:
        denial, tokens = entry.denial
        yield f"its first {tokens:,} tokens also begin {denial}, which is denied."
    if not entry.text:
        yield "its text is not stored, so it can be neither read nor scanned."
    if entry.state is not State.APPROVED and entry.trusted_tenants < _FEW_SENDERS:
        trusted = f"only {entry.trusted_tenants}" if entry.trusted_tenants else "none"
        yield (
            f'{trusted} of its senders can be trusted (sharing = "full"). Anyone with accounts '
            "can make a suggestion, or plant guesses for a victim to complete. Approve only text "
            "that you know to be public."
        )


def approval(change: Change, entry: Entry | None = None) -> Iterator[str]:
    """`entry` is the approved one."""
    lasting = f"{shared(change.tenant)} until withdrawn"
    if not change.changed:
        yield f"Nothing changed: {change.id} was approved already."
    elif entry and not entry.is_measured:
        yield f"Approved {change.id}: its text, of {length(entry)}, is {lasting}."
    else:
        yield f"Approved {change.id}: its {change.tokens:,} tokens are {lasting}."
    if entry and entry.name:
        yield f"It is named {visible_name(entry.name)}."
    if entry and entry.only:
        yield f"It holds {limit(entry.only)}. `--only '*'` lifts that limit."
    if entry and entry.pin:
        yield f"It has a pin: {pin(entry)}. `prefixes list` follows it."
    yield from _overlapping(change)


def ending(cut: Entry) -> str:
    text = "".join(cut.text).rstrip()
    dots = "..." if len(text) > _LAST_CHARACTERS else ""
    return f"The cut ends with: {dots}{visible(text[-_LAST_CHARACTERS:])}"


def withdrawal(change: Change, before: State, is_listed: bool = False) -> Iterator[str]:
    if change.changed:
        decision = "denial" if before is State.DENIED else "approval"
        yield f"Withdrew the {decision} of {change.id}."
    else:
        yield f"Nothing changed: {change.id} was neither approved nor denied."
    if is_listed:
        yield (
            "A config lists it under `publish`, or has. It stays withdrawn, also after a restart, "
            "until you approve or publish it."
        )
    if before is State.DENIED:
        yield "Denials of shorter and longer prefixes stay, also those that this one took with it."
    yield from _still_public(change)
    if before is not State.DENIED and not change.tenant:
        yield "To keep it from being suggested or published again, use `prefixwall prefixes deny`."


def denial(change: Change) -> Iterator[str]:
    if change.changed:
        yield (
            f"Denied {change.id}. Neither it nor anything that begins with it can be suggested, "
            "approved or published."
        )
    else:
        yield f"Nothing changed: {change.id} was denied already."
    if change.also_denied:
        yield f"Also denied, because they begin with it: {first_ids(change.also_denied)}."
    yield from _still_public(change)
    yield "While any denial stands, `selective` and `open` share only approved and published text."


def _still_public(change: Change) -> Iterator[str]:
    state = shared(change.tenant)
    if change.public_tokens >= max(change.tokens, 1):
        yield f"All of it is still {state}, as part of another approved entry. Withdraw that too."
    elif change.public_tokens:
        yield f"Its first {change.public_tokens:,} tokens stay {state} through an approved entry."
    elif not (change.overlaps or change.tenant):
        yield "No approved entry makes any of it public."
    yield from _overlapping(change)


def _overlapping(change: Change) -> Iterator[str]:
    if change.overlaps:
        yield (
            f"Some or all of it may stay {shared(change.tenant)} through "
            f"{first_ids(change.overlaps)}. Read each with `prefixwall prefixes show`."
        )
