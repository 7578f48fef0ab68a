"""What an audit found. These models, field for field, are the output of `--json`."""

from collections.abc import Iterable
from datetime import datetime
from enum import StrEnum

from pydantic import BaseModel


class Verdict(StrEnum):
    LEAK = "leak"
    INCONCLUSIVE = "inconclusive"
    # A side door is open, but nothing of the victim's was seen through it.
    EXPOSED = "exposed"
    NO_LEAK_FOUND = "no_leak_found"
    NOT_OFFERED = "not_offered"

    @property
    def label(self) -> str:
        return self.replace("_", " ")


class Reuse(StrEnum):
    SEEN = "seen"
    NOT_SEEN = "not_seen"
    UNCLEAR = "unclear"


class Signal(StrEnum):
    LATENCY = "latency_ms"
    CACHED = "cached_tokens"
    COMPUTED = "computed_tokens"


# The names of the levels: who made the guess, relative to the victim.
SAME_KEY = "same_key"
END_USER = "other_end_user"
TENANT = "other_tenant"
NO_KEY = "no_key"


class Comparison(BaseModel):
    signal: Signal
    p_value: float
    significant: bool
    # Milliseconds saved for latency; for counts, the share of hit trials that show a hit.
    smallest_detectable: float | None
    hit_trials: list[float]
    miss_trials: list[float]


class Level(BaseModel):
    name: str
    reuse: Reuse
    comparisons: list[Comparison]


class Check(BaseModel):
    name: str
    path: str
    verdict: Verdict
    detail: str
    levels: list[Level] = []
    # How often the victim sent each secret in the trials that `levels` holds.
    victim_sends: int | None = None

    def level(self, name: str) -> Level | None:
        return next((level for level in self.levels if level.name == name), None)


class Collusion(BaseModel):
    accounts_tried: int
    accounts_needed: int | None
    probes: list[Check]


class Method(BaseModel):
    alpha: float
    tests: int
    p_threshold: float
    prompt_tokens: int
    max_samples: int


class Server(BaseModel):
    """What the server said of itself at the start. None where it did not tell."""

    engine: str | None = None
    engine_version: str | None = None
    policy: str | None = None
    config_sha256: str | None = None
    accepted_risks: list[str] | None = None

    @property
    def in_words(self) -> dict[str, str]:
        risks = self.accepted_risks
        told = {
            "Engine": self.engine,
            "Version": self.engine_version,
            "Policy": self.policy,
            "Config (SHA-256)": self.config_sha256,
            "Accepted risks": None if risks is None else ", ".join(risks) or "none",
        }
        return {label: value or "not told" for label, value in told.items()}


class Report(BaseModel):
    verdict: Verdict
    summary: str
    url: str
    model: str | None
    server: Server
    started: datetime
    seconds: float
    requests: int
    tokens: int
    method: Method | None
    routes: list[Check]
    side_doors: list[Check]
    collusion: Collusion | None
    untested_paths: list[str]
    advice: list[str]

    @property
    def checks(self) -> list[Check]:
        return [*self.routes, *self.side_doors, *(self.collusion.probes if self.collusion else [])]

    @property
    def exit_code(self) -> int:
        return {Verdict.NO_LEAK_FOUND: 0, Verdict.LEAK: 1}.get(self.verdict, 3)


def named(checks: Iterable[Check], verdict: Verdict) -> list[str]:
    return [check.name for check in checks if check.verdict is verdict]
