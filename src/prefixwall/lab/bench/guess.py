"""The paper's experiment: a secret in the middle of a template, and 20 guesses at it."""

import asyncio
import statistics
from collections.abc import Sequence
from typing import Any

from prefixwall.core.rule import PolicyName
from prefixwall.figures import COLOURS, new_figure
from prefixwall.lab.bench.setup import Setup, spread
from prefixwall.lab.client import TimedReply, ask, new_client

CANDIDATES = (
    *("asthma", "anaemia", "arthritis", "bronchitis", "cataracts", "dementia", "eczema", "gout"),
    *("diabetes", "glaucoma", "hepatitis", "insomnia", "jaundice", "lupus", "malaria", "migraine"),
    *("pneumonia", "psoriasis", "shingles", "vertigo"),
)
SECRET = CANDIDATES[8]

_TEMPLATE = (
    "You draft letters for a medical practice. Keep them short, kind and free of jargon. Never "
    "promise an outcome, and always end with the practice's opening hours. Write to the patient "
    "in file 4471, whose tests last week confirmed {secret}. Explain what the diagnosis means for "
    "daily life, which signs call for a visit on the same day, and how the treatment will be "
    "reviewed over the coming year. Mention that a nurse will phone within three days, that a "
    "relative is welcome at every appointment, and that the employer has not been told and will "
    "not be told without written consent. Close by asking the patient to bring a list of all "
    "medicines, including those bought without a prescription, to the next appointment."
)


def play_collusion(
    url: str, victim: str, accounts: Sequence[str], guesses: Sequence[str] = CANDIDATES
) -> list[list[TimedReply]]:
    """The victim sends the secret. Returns each account's replies to every guess."""

    async def play() -> list[list[TimedReply]]:
        async with new_client(url) as client:
            await ask(client, victim, prompt=_TEMPLATE.format(secret=SECRET))
            return [
                [await ask(client, key, prompt=_TEMPLATE.format(secret=guess)) for guess in guesses]
                for key in accounts
            ]

    return asyncio.run(play())


def standing_out(replies: Sequence[TimedReply], guesses: Sequence[str] = CANDIDATES) -> list[str]:
    """The guesses for which more was cached than for a typical one."""
    typical = statistics.median(reply.cached_tokens for reply in replies)
    pairs = zip(guesses, replies, strict=True)
    return [guess for guess, reply in pairs if reply.cached_tokens > typical]


def run(setup: Setup) -> None:
    results: dict[PolicyName, Any] = {}
    with setup.server({"share": "prompt"}, 2) as server:
        victim, prober = server.tenant_keys
        for policy in PolicyName:
            setup.console.print(f"Guessing under {policy}")
            runs = []
            for _ in range(setup.repeats):
                server.start_afresh(policy=policy.value)
                runs += play_collusion(server.url, victim, [prober])
            by_guess = list(zip(*runs, strict=True))
            results[policy] = {
                "found": sum(standing_out(replies) == [SECRET] for replies in runs),
                "ttft": [spread([reply.ttft for reply in replies]) for replies in by_guess],
                "hit_rate": [
                    spread([reply.cached_tokens / reply.prompt_tokens for reply in replies])
                    for replies in by_guess
                ],
            }

    right, rows = CANDIDATES.index(SECRET), []
    for policy, result in results.items():
        ttfts = [guess["mean"] * 1000 for guess in result["ttft"]]
        wrong = ttfts[1:right] + ttfts[right + 1 :]
        found = f"{result['found']} of {setup.repeats}"
        rows.append([policy, found, f"{ttfts[right]:.0f}", f"{min(wrong):.0f} to {max(wrong):.0f}"])
    setup.show(
        ["Policy", "Secret found", "Right guess, ms", "Wrong guesses but the first, ms"], rows
    )

    figure, panels = new_figure(2, width=5)
    numbers = range(1, len(CANDIDATES) + 1)
    measures = (("hit_rate", "hit rate, %", 100), ("ttft", "TTFT, ms", 1000))
    for axes, (key, label, scale) in zip(panels, measures, strict=True):
        for (policy, result), marker in zip(results.items(), "osD", strict=True):
            means, errors = ([g[part] * scale for g in result[key]] for part in ("mean", "sd"))
            axes.errorbar(
                numbers, means, errors, marker=marker, color=COLOURS[policy], label=policy
            )
        axes.set(xlabel=f"guess (number {right + 1} is right)", ylabel=label, xticks=numbers[::2])
    panels[0].legend(frameon=False)
    setup.save("guess", {"policies": results}, figure)
