"""`prefixwall demo`: the leak, the cure and the reuse, on a real engine."""

import asyncio
import time
from collections.abc import Collection, Sequence

from rich.console import Console
from rich.table import Column, Table

from prefixwall import SMALL_MODEL
from prefixwall.approvals.entries import Entry, State
from prefixwall.errors import PrefixWallError
from prefixwall.lab.bench.guess import CANDIDATES, SECRET, play_collusion, standing_out
from prefixwall.lab.client import TimedReply, ask, new_client
from prefixwall.lab.local_server import SMALL_MODEL_FLAGS
from prefixwall.lab.managed_server import ManagedServer
from prefixwall.lab.starting import start_server
from prefixwall.suggestions.display import terminal, wording
from prefixwall.suggestions.review import Review

_GUESSES = CANDIDATES[6:12]
# More than the three senders who make a suggestion.
_COLLUDERS = 4
# Enough for a suggestion, and then two who have never sent the prompt.
_SENDERS, _NEWCOMERS = 3, 2
_SUGGESTION_SECONDS = 60
_SYSTEM_PROMPT = (
    "You are the help desk of an online shop. Answer questions about orders, delivery, returns and "
    "invoices. Be brief and polite, and ask for the order number when you need it. Returns are "
    "free for thirty days, and refunds take up to a week. Parcels leave the warehouse on working "
    "days. Never ask for a password or a card number. When you cannot help, say so, and offer to "
    "pass the question on to a person, who will reply by the next working day. Do not discuss "
    "other shops, and do not guess at stock or prices: look them up, or say that you cannot."
)
_PRACTICE_PROMPT = (
    "You answer the patients of a medical practice. Use plain words, and keep to what a nurse "
    "could say on the phone. Never change a dose, and never promise an outcome. If anything sounds "
    "urgent, tell the patient to call the emergency number at once. Otherwise end by offering an "
    "appointment on a working day, between eight in the morning and six in the evening."
)
_CONFIDENCE = (
    "I have {}, as I learnt last week. I have not told my employer or my family, and I would like "
    "it to stay that way for now. What does it mean for my work, which has night shifts and a lot "
    "of driving? Which signs should bring me in on the same day, and how often will you want to "
    "see me over the coming year?"
)
_QUESTIONS = (
    "Where is my parcel?",
    "Can I return a lamp?",
    "I need an invoice.",
    "Do you ship abroad?",
    "My refund is late.",
)


def run_demo(console: Console) -> bool:
    """True only if every step came out as it is told."""
    tenants = 1 + _COLLUDERS + _SENDERS + _NEWCOMERS
    with start_server(
        console, SMALL_MODEL, SMALL_MODEL_FLAGS, {"policy": "open"}, tenants
    ) as server:
        victim, *others = server.tenant_keys
        colluders, customers = others[:_COLLUDERS], others[_COLLUDERS:]
        console.print(
            f"\nA victim sends a template with a diagnosis in the middle: [bold]{SECRET}[/].\n"
            f"Other tenants know the template and try {len(_GUESSES)} diagnoses. "
            "The tables show cached tokens."
        )
        _heading(console, "1. Without protection (as stock vLLM), one account guesses")
        exposed = _guess(console, server.url, victim, colluders[:1])

        server.configure(policy="isolate")
        _heading(console, "2. With the config of `prefixwall init`, four accounts collude")
        protected = _guess(console, server.url, victim, colluders)

        _heading(console, "3. Ann and Bob use one tenant's app. Ann sends the secret; Bob guesses")
        apart = _guess_as_a_colleague(console, server.url, victim)

        with server.catalogue() as catalogue:
            reused = _share_a_common_prompt(console, server, catalogue, customers)
    return exposed == {SECRET} and not protected and apart and reused


def _guess(console: Console, url: str, victim: str, accounts: Sequence[str]) -> set[str]:
    with console.status("Guessing"):
        seen = play_collusion(url, victim, accounts, _GUESSES)
    found = {guess for replies in seen for guess in standing_out(replies, _GUESSES)}
    columns = {f"Account {number}": replies for number, replies in enumerate(seen, 1)}
    console.print(_table("Guess", _GUESSES, columns, found))
    if found:
        console.print(f"[bold red]Secret found: {', '.join(sorted(found))}.")
    else:
        console.print("[bold green]Nothing found: no guess stands out.")
    return found


def _guess_as_a_colleague(console: Console, url: str, key: str) -> bool:
    """Ann makes the same guesses, which shows what a hit would look like."""

    async def play(user: str, guesses: Sequence[str]) -> list[TimedReply]:
        system = {"role": "system", "content": _PRACTICE_PROMPT}
        turns = [{"role": "user", "content": _CONFIDENCE.format(guess)} for guess in guesses]
        async with new_client(url) as client:
            return [await ask(client, key, user=user, messages=[system, turn]) for turn in turns]

    with console.status("Guessing"):
        asyncio.run(play("ann", [SECRET]))
        bob, ann = (asyncio.run(play(user, _GUESSES)) for user in ("bob", "ann"))
    console.print(_table("Guess", _GUESSES, {"Bob": bob, "Ann herself": ann}, ()))
    if found := standing_out(bob, _GUESSES):
        console.print(f"[bold red]Secret found: {', '.join(found)}.")
    else:
        console.print(
            f"[bold green]Nothing found, yet Bob reuses {bob[0].cached_tokens} tokens of the "
            "app's system prompt."
        )
    return not found and bob[0].cached_tokens > 0 and standing_out(ann, _GUESSES) == [SECRET]


def _share_a_common_prompt(
    console: Console, server: ManagedServer, catalogue: Review, tenants: Sequence[str]
) -> bool:
    _heading(console, "4. Three tenants send one system prompt, which makes a suggestion")
    before = _send_common_prompt(console, server.url, tenants[:_SENDERS], 1)
    entry = _wait_for_suggestion(catalogue)
    console.print("\n$ prefixwall prefixes list")
    console.print(*terminal.table([entry], console.width), sep="\n", markup=False)

    _heading(console, "5. The operator knows that this text is public, and approves it")
    console.print(f"$ prefixwall prefixes approve {entry.id}")
    change = catalogue.approve(entry.id, "demo")
    console.print(*wording.approval(change), markup=False)
    server.wait_for_catalogue()

    _heading(console, "6. The next tenant fills the shared copy, and all after it reuse that")
    last = _send_common_prompt(console, server.url, tenants[_SENDERS:], _SENDERS + 1)[-1]
    console.print(
        f"Tenant {len(tenants)} reused {last.cached_tokens} of its {last.prompt_tokens} prompt "
        "tokens. With a salt per tenant it would have reused none."
    )
    stayed_private = not any(reply.cached_tokens for reply in before)
    is_that_prompt = _SYSTEM_PROMPT[:100] in "".join(entry.text) and entry.tenants == _SENDERS
    reused = 0 < last.cached_tokens <= change.tokens
    return stayed_private and is_that_prompt and change.changed and reused


def _send_common_prompt(
    console: Console, url: str, tenants: Sequence[str], first_number: int
) -> list[TimedReply]:
    """One system prompt, and a different question from each tenant."""
    system = {"role": "system", "content": _SYSTEM_PROMPT}

    async def play() -> list[TimedReply]:
        async with new_client(url) as client:
            return [
                await ask(client, key, messages=[system, {"role": "user", "content": question}])
                for key, question in zip(tenants, _QUESTIONS[first_number - 1 :], strict=False)
            ]

    replies = asyncio.run(play())
    names = [f"tenant {first_number + offset}" for offset in range(len(tenants))]
    console.print(_table("Sender", names, {"Cached": replies}, ()))
    return replies


def _wait_for_suggestion(catalogue: Review) -> Entry:
    deadline = time.monotonic() + _SUGGESTION_SECONDS
    while time.monotonic() < deadline:
        for entry in catalogue.entries(with_text=True):
            if entry.state is State.SUGGESTED:
                return entry
        time.sleep(0.1)
    raise PrefixWallError("The common prompt was never suggested. Please report this.")


def _heading(console: Console, text: str) -> None:
    console.print(f"\n{text}", style="bold", markup=False)


def _table(
    heading: str,
    names: Sequence[str],
    columns: dict[str, list[TimedReply]],
    marked: Collection[str],
) -> Table:
    """Each cell has the time to first token too, which leaks even where counts are hidden."""
    table = Table(heading, *(Column(title, justify="right") for title in columns), box=None)
    for name, *replies in zip(names, *columns.values(), strict=True):
        cells = (f"{each.cached_tokens} [dim]({each.ttft * 1000:4.0f} ms)" for each in replies)
        table.add_row(name, *cells, style="bold red" if name in marked else None)
    return table
