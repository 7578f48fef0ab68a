"""One run of `prefixwall replay`: reads the trace and the config, and puts the question."""

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, Protocol, TextIO

from rich.console import Console
from rich.progress import Progress

from prefixwall.config.schema import Config
from prefixwall.core.rule import Requester
from prefixwall.errors import PrefixWallError
from prefixwall.replay.configured import Configured
from prefixwall.replay.findings import Findings
from prefixwall.replay.options import CacheScope, Share
from prefixwall.replay.prefixes import write_prefixes
from prefixwall.replay.scopes import Scopes, has_salt_per_tenant
from prefixwall.replay.simulation import Conditions, Outcome
from prefixwall.replay.study import Observer, Question, Study
from prefixwall.replay.timeline import Step, Timeline
from prefixwall.replay.traces.reader import Reading, read_trace

_PROGRESS_EVERY = 1000
_POOLS = (
    "The salt and open evict as a stock engine does. The other rows' savings include what fair "
    "eviction, pins and cache_ttl gain or cost."
)
_NO_CLOCK = "No time passes in this trace, so cache_hold and cache_ttl are left out."


class BaselineRun(Protocol):
    """Another defence, which sees every request after the policies have."""

    outcome: Outcome

    def __call__(self, step: Step, requester: Requester) -> None: ...

    def costs(self) -> Mapping[str, float]: ...


# Its second argument turns tokens into text.
NewBaseline = Callable[[Study, Callable[[Sequence[int]], str]], BaselineRun]


class Replay:
    def __init__(
        self,
        trace: Path,
        reading: Reading,
        spool: BinaryIO,
        config: Path | None,
        share: Share | None,
        scope: CacheScope | None,
        console: Console,
        keep_openings: bool,
    ) -> None:
        self._reading, self._console = reading, console
        # Before the trace, which may take minutes to read.
        configured = Configured(config, share) if config else None
        with self._progress() as progress:
            task = progress.add_task("Reading")
            requests = read_trace(
                trace, reading, lambda done, of: progress.update(task, completed=done, total=of)
            )
            self._timeline = timeline = Timeline(requests, spool, keep_openings)
        if not timeline.blocks:
            raise PrefixWallError(f"{trace}: holds no requests that fill a whole block.")
        self.notes = reading.notes()
        if timeline.tenants_are_sessions:
            self.notes.append(
                "Each session stands for a tenant, which overstates what sharing gains."
            )
        if is_salted := has_salt_per_tenant(timeline.senders):
            self.notes.append(
                "Each tenant sends one cache_salt with all its requests. To share anything, set "
                'client_salt = "ignore".' + ("" if configured else " The figures assume that.")
            )
        if configured:
            self._conditions = configured.conditions(timeline, reading.prompts)._replace(
                scope=scope
            )
            self.notes += configured.notes
            share = Share(configured.config.share)
        else:
            rules = Config(
                share=(share or Share.PROMPT).value,
                client_salt="ignore" if is_salted else "subdivide",
            )
            self._conditions = Conditions(
                scope_of=Scopes(rules, {}, ()), scope=scope or CacheScope.TENANT
            )
        if not timeline.known_preambles:
            self.notes.append(
                "No request has a known preamble, so the catalogue suggests nothing. The approved "
                "prefixes below would have to be published by hand."
            )
            if timeline.users:
                self.notes.append("So a tenant's users have no preamble in common.")
            if share is Share.PREAMBLE:
                self.notes.append('So selective lends nothing under share = "preamble".')

    def require_text(self, flag: str) -> None:
        if not all(root.has_tokens for root in self._timeline.tree.roots):
            raise PrefixWallError(
                f"{flag} needs the prompts' text, and this trace has block hashes."
            )

    def study(
        self,
        question: Question,
        cache_blocks: int | None,
        block_size: int | None,
        kv_bytes_per_token: int | None,
        per_request: TextIO | None,
        baselines: Mapping[str, NewBaseline],
    ) -> Findings:
        timeline = self._timeline
        conditions = self._conditions._replace(cache_blocks=cache_blocks)
        if not timeline.duration:
            conditions = conditions._replace(
                pool=dataclasses.replace(conditions.pool, hold_seconds=0)
            )
        with self._progress() as progress:
            task = progress.add_task("Replaying", total=len(timeline))

            def advance(step: Step, _: Requester) -> None:
                if step.number % _PROGRESS_EVERY == 0:
                    progress.update(task, completed=step.number)

            study = Study(timeline, question, conditions, advance)
            if study.is_fair:
                self.notes.append(_POOLS if timeline.duration else _NO_CLOCK)
                self._console.print(self.notes[-1])
            rows: dict[str, Outcome] = {str(name): each for name, each in study.policies.items()}
            runs = {name: new(study, self._reading.decode) for name, new in baselines.items()}
            rows |= {name: run.outcome for name, run in runs.items()}
            observers: list[Observer] = [*runs.values()]
            if per_request:
                observers.append(functools.partial(_write_hits, per_request, rows))
            study.run(observers)
        results = {name: (run.outcome, run.costs()) for name, run in runs.items()}
        return Findings(study, timeline.block_size(block_size), kv_bytes_per_token, results)

    def write_prefixes(self, folder: Path, findings: Findings) -> None:
        write_prefixes(
            folder,
            findings.worth_approving,
            self._timeline,
            self._conditions.suggest_after,
            self._reading.decode,
        )
        self._console.print(
            f"Wrote {len(findings.prefixes)} prefixes to {folder}. They hold tenants' text, or its "
            f"tokens for {self._reading.model} (--model). Read each before you publish it."
        )
        if raw := sum(prefix.by_hand for prefix in findings.prefixes):
            self._console.print(
                f"{raw} of them are from raw prompts, so they may reach into conversations."
            )

    def _progress(self) -> Progress:
        return Progress(
            console=self._console, transient=True, disable=not self._console.is_terminal
        )


def _write_hits(file: TextIO, rows: dict[str, Outcome], step: Step, _: Requester) -> None:
    for name, outcome in rows.items():
        line = {"policy": name, "tenant": step.sender.tenant, "hit_blocks": outcome.last_hit}
        print(json.dumps(line), file=file)
