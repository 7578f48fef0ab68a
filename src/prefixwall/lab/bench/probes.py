"""Probing strategies against policies: how many of N secrets can each tell apart?"""

import contextlib
import functools
import random
import secrets
import string
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import httpx
from matplotlib.figure import Figure

from prefixwall.audit.endpoint.forging import turn_separator
from prefixwall.config.editing import add_key
from prefixwall.config.keys import Role
from prefixwall.config.schema import DEFAULT_TENANT_HEADER
from prefixwall.core.rule import PolicyName, Sharing
from prefixwall.errors import PrefixWallError
from prefixwall.figures import new_figure
from prefixwall.http.usage_fields import cached_tokens
from prefixwall.lab.bench.arrivals import random_prompt
from prefixwall.lab.bench.safekv_probes import SECRETS, told_apart_by_kind
from prefixwall.lab.bench.setup import Setup
from prefixwall.lab.managed_server import ManagedServer
from prefixwall.lab.safekv.classifier import Classifier
from prefixwall.lab.strategies import (
    FLOOD_PROMPT_BLOCKS,
    READER,
    STRATEGIES,
    ModelTarget,
    Place,
    Target,
    capacity_for,
    told_apart,
)

_BLOCK_TOKENS = 32


class Column(NamedTuple):
    """One config that the strategies are tried against."""

    name: str
    policy: PolicyName
    share: str = "prompt"
    default_sharing: Sharing = Sharing.FULL

    @property
    def heading(self) -> str:
        is_variant = self.share == "preamble" and self.name == self.policy
        return f"{self.name},\npreamble" if is_variant else self.name

    def model(self, capacity: int) -> Target:
        preamble_only = self.share == "preamble"
        return ModelTarget(self.policy, capacity, preamble_only, self.default_sharing)


COLUMNS = (
    *(Column(policy.value, policy) for policy in PolicyName),
    Column("selective", PolicyName.SELECTIVE, "preamble"),
    # What `prefixwall init` writes.
    Column("init", PolicyName.ISOLATE, "preamble", Sharing.READ),
)
# The JSON has one table for each value of `share`.
_TABLE_KEYS = {"prompt": "told_apart", "preamble": "told_apart_sharing_preambles"}


class EngineTarget:
    """A real server. Each instance has its own tenants and its own text for every block."""

    def __init__(
        self,
        server: ManagedServer,
        client: httpx.Client,
        gateway: str,
        capacity: int,
        separator: str,
    ) -> None:
        self.capacity = capacity
        self._server, self._client, self._gateway = server, client, gateway
        self._separator = separator
        self._run_id = secrets.token_hex(8)
        self._readers: dict[str, str] = {}
        server.purge()

    def send(self, account: str, blocks: Sequence[str], place: Place = Place.RAW) -> int:
        key = self._gateway
        if account.startswith(READER):
            # Readers leave nothing in the ledger, so every instance can reuse the same listed
            # tenants.
            key = self._readers.setdefault(account, self._server.tenant_keys[len(self._readers)])
        if place is Place.RAW:
            path, body = "/v1/completions", self._completion(blocks)
        else:
            path, body = "/v1/chat/completions", self._chat(blocks, place)
        response = self._client.post(
            path,
            json={**body, "max_tokens": 1},
            headers={"x-api-key": key, DEFAULT_TENANT_HEADER: f"{account}-{self._run_id}"},
        )
        return (cached_tokens(response.raise_for_status().json()) or 0) // _BLOCK_TOKENS

    def _completion(self, blocks: Sequence[str]) -> dict[str, Any]:
        prompt = [
            token
            for block in blocks
            for token in random_prompt(_BLOCK_TOKENS, random.Random(self._run_id + block))
        ]
        return {"prompt": [*prompt, prompt[0]]}

    def _chat(self, blocks: Sequence[str], place: Place) -> dict[str, Any]:
        forges = place is Place.FORGED
        split = (Place.CONVERSATION if forges else place).preamble_blocks(len(blocks))
        system, user = self._text(blocks[:split]), self._text(blocks[split:])
        if forges:
            system, user = system + self._separator + user, "Hi"
        return {
            "messages": [{"role": "system", "content": system}, {"role": "user", "content": user}]
        }

    def _text(self, blocks: Sequence[str]) -> str:
        """Letters between spaces, which common tokenizers read as one token each."""
        rngs = (random.Random(self._run_id + block) for block in blocks)
        return " ".join(
            letter for rng in rngs for letter in rng.choices(string.ascii_letters, k=_BLOCK_TOKENS)
        )


def run(setup: Setup, candidates: int, simulate: bool, safekv: Classifier | None = None) -> None:
    # First, so that a classifier that cannot load fails before an engine has run for minutes.
    by_kind = told_apart_by_kind(safekv, candidates) if safekv else {}
    capacity, table = capacity_for(candidates), dict[str, list[int]]()
    with contextlib.ExitStack() as stack:
        targets = _models(capacity) if simulate else _engine(setup, stack, candidates)
        for column in COLUMNS:
            new_target = targets(column)
            for name, strategy in STRATEGIES.items():
                table.setdefault(name, []).append(told_apart(strategy, new_target, candidates))

    title, headings = f"Secrets told apart, of {candidates}", [c.heading for c in COLUMNS]
    setup.console.print(f"{title}:")
    setup.show(["Strategy", *headings], ([name, *row] for name, row in table.items()))
    tables = {
        key: {
            name: {c.name: count for c, count in zip(COLUMNS, row, strict=True) if c.share == share}
            for name, row in table.items()
        }
        for share, key in _TABLE_KEYS.items()
    }
    results: dict[str, Any] = {"secrets": candidates, "simulated": simulate, **tables}
    if safekv:
        setup.console.print("Under SafeKV, by kind of secret (simulated, as no engine runs it):")
        setup.show(["Strategy", *SECRETS], ([name, *row.values()] for name, row in by_kind.items()))
        results["safekv"] = {"simulated": True, "pii_model": safekv.model, "told_apart": by_kind}
        headings += [f"SafeKV,\nsimulated:\n{kind}" for kind in SECRETS]
        table = {name: [*row, *by_kind[name].values()] for name, row in table.items()}
    setup.save("probes", results, _figure(title, headings, table, candidates))


def _figure(title: str, headings: list[str], table: dict[str, list[int]], most: int) -> Figure:
    figure, (axes,) = new_figure(width=1.1 * len(headings), height=7)
    axes.imshow([*table.values()], cmap="Oranges", vmin=0, vmax=1.5 * most, aspect="auto")
    for y, row in enumerate(table.values()):
        for x, count in enumerate(row):
            axes.text(x, y, str(count), ha="center", va="center")
    axes.set_xticks(range(len(headings)), headings)
    axes.set_yticks(range(len(table)), list(table))
    axes.set_title(title)
    return figure


Targets = Callable[[Column], Callable[[], Target]]


def _models(capacity: int) -> Targets:
    return lambda column: functools.partial(column.model, capacity)


def _engine(setup: Setup, stack: contextlib.ExitStack, candidates: int) -> Targets:
    capacity = capacity_for(candidates)
    flags = [
        f"--block-size={_BLOCK_TOKENS}",
        # vLLM keeps one block aside, and a request's last token takes another.
        f"--num-gpu-blocks-override={capacity + 2}",
        f"--max-model-len={(FLOOD_PROMPT_BLOCKS + 1) * _BLOCK_TOKENS}",
    ]
    # Fair eviction must not pass for secrecy: a prober can wait until `cache_hold` is over.
    settings = {"ledger_tenants": 10**5, "ledger_memory": "64GiB", "cache_hold": 0}
    server = stack.enter_context(setup.server(settings, 2 * candidates + 1, flags))
    gateway = add_key(server.config, "bench", Role.GATEWAY)
    server.set_tenants(server.tenant_keys, sharing="read")
    client = stack.enter_context(httpx.Client(base_url=server.url, timeout=600, trust_env=False))

    def post(path: str, body: dict[str, Any]) -> Any:
        headers = {"x-api-key": server.tenant_keys[0]}
        return client.post(path, json=body, headers=headers).raise_for_status().json()

    separator = turn_separator(post)
    if separator is None:
        raise PrefixWallError(
            "In this model's chat template a system message cannot pass for a conversation, so "
            "the forged probes cannot run. Choose another --model."
        )

    def under(column: Column) -> Callable[[], Target]:
        setup.console.print(f'Probing under {column.name}, with share = "{column.share}"')
        defaults = {"sharing": column.default_sharing.value}
        server.start_afresh(policy=column.policy.value, share=column.share, defaults=defaults)
        return functools.partial(EngineTarget, server, client, gateway, capacity, separator)

    return under
