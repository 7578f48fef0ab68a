"""Runs trials in random order, and more of them while the evidence is short of a verdict."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import median

from prefixwall.audit import evidence, statistics
from prefixwall.audit.client import Caller
from prefixwall.audit.evidence import Judgement, Samples
from prefixwall.audit.prompts import Prompt, Prompts
from prefixwall.audit.replies import Reply
from prefixwall.audit.results import SAME_KEY, Check, Level, Method, Reuse, Signal, Verdict
from prefixwall.audit.routes import Route
from prefixwall.audit.trials import Callers, Script, Step, lone_guess

Ask = Callable[[Route, Caller, Prompt], Reply]


@dataclass(frozen=True)
class Experiment:
    name: str
    route: Route
    victim: Caller
    probers: Callers
    script: Script = lone_guess
    # Levels that are reported, but do not decide the verdict.
    informative: frozenset[str] = frozenset()

    @property
    def tests_per_look(self) -> int:
        return (len(self.probers) + 1) * len(Signal)

    def steps(self, samples: int, prompt_tokens: int, rng: random.Random) -> Iterator[Step]:
        hits = rng.sample([True, False] * samples, 2 * samples)
        return self.script(self.victim, self.probers, hits, Prompts(prompt_tokens, rng))

    def run(self, ask: Ask, method: Method, rng: random.Random, patient: bool = True) -> Check:
        """Unless `patient`, it gives up at a look that shows no sign of any cache."""
        measured = {level: Samples() for level in (SAME_KEY, *self.probers)}
        for samples in statistics.looks(method.max_samples):
            missing = samples - len(measured[SAME_KEY].hits)
            # Drawn in advance, so that making a prompt takes no time between two requests.
            for step in list(self.steps(missing, method.prompt_tokens, rng)):
                reply = ask(self.route, step.caller, step.prompt)
                if step.level:
                    level = measured[step.level]
                    (level.hits if step.hit else level.misses).append(reply)
            check = self._judge(measured, method)
            if _is_settled(check) or not (patient or evidence.any_sign(check.levels, method)):
                break
        return check

    def _judge(self, measured: dict[str, Samples], method: Method) -> Check:
        control = evidence.judge_control(SAME_KEY, measured[SAME_KEY], method)
        judged = [evidence.judge(name, measured[name], control, method) for name in self.probers]
        deciding = [each for each in judged if each.level.name not in self.informative]
        verdict, detail = _verdict(deciding, control)
        levels = [control, *(each.level for each in judged)]
        return Check(
            name=self.name, path=self.route.path, verdict=verdict, detail=detail, levels=levels
        )


def _is_settled(check: Check) -> bool:
    # Counts can be doctored for other tenants only, so a pass waits for the clock if it can.
    clock_shows_cache = evidence.latency(check.levels[0]).significant
    return check.verdict is Verdict.LEAK or (
        check.verdict is Verdict.NO_LEAK_FOUND and clock_shows_cache
    )


def _verdict(deciding: list[Judgement], control: Level) -> tuple[Verdict, str]:
    levels = [each.level for each in deciding]
    if leaking := next((level for level in levels if level.reuse is Reuse.SEEN), None):
        return Verdict.LEAK, _describe_leak(leaking)
    if doubt := next((each.doubt for each in deciding if each.doubt), None):
        return Verdict.INCONCLUSIVE, doubt
    return Verdict.NO_LEAK_FOUND, _describe_reach(levels, control)


def _describe_leak(level: Level) -> str:
    units = {
        Signal.LATENCY: "ms",
        Signal.CACHED: "cached tokens",
        Signal.COMPUTED: "computed tokens",
    }
    shown = [comparison for comparison in level.comparisons if comparison.significant]
    figures = ", ".join(
        f"{median(c.hit_trials):.0f} against {median(c.miss_trials):.0f} {units[c.signal]}"
        for c in shown
    )
    who, p_value = level.name.replace("_", " "), min(c.p_value for c in shown)
    return f"{who}: hit trials differ from miss trials (medians {figures}; p = {p_value:.1e})"


def _describe_reach(levels: list[Level], control: Level) -> str:
    own = evidence.latency(control)
    shift = max(evidence.latency(level).smallest_detectable or 0 for level in levels)
    reach = f"a saving of {shift:.1f} ms would have shown"
    if not own.significant:
        return f"by token counts alone: the clock did not resolve the victim's own hits; {reach}"
    saving = median(own.miss_trials) - median(own.hit_trials)
    return f"{reach}; the victim's own hits save {saving:.1f} ms"
