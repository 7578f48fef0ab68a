"""What an audit is asked to do, checked before any request is sent."""

import re
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from prefixwall.audit.endpoint.routes import ROUTE_NAMES
from prefixwall.audit.endpoint.schemas import GRAMMAR_NAMES
from prefixwall.errors import PrefixWallError

# Another end user on the victim's key puts the victim's conversation into its system text.
COLLEAGUE_CHECK = "colleague-forged"
DOOR_NAMES = (
    *("no-key", "forged-salt", "dropped-salt", "metrics", "stored-response"),
    *(*GRAMMAR_NAMES, "adapters", COLLEAGUE_CHECK),
)
# The collusion probes on chat requests, each named for its method and for where the secret is.
PLACED_NAMES = tuple(
    f"{method}-{place}"
    for place in ("conversation", "forged", "preamble")
    for method in ("pooled", "planted")
)
COLLUSION_NAMES = ("pooled-guess", "plant-and-read", *PLACED_NAMES)
CHECK_NAMES = (*ROUTE_NAMES, *DOOR_NAMES, *COLLUSION_NAMES)
FAIL_ON = ("end-user", "system-text", "exposed")
# The default budget. Each extra key adds as much again, since it takes part in every trial.
REQUESTS_PER_PROBER, TOKENS_PER_PROBER = 10_000, 5_000_000


@dataclass(frozen=True)
class AuditSettings:
    url: str
    victim_key: str = field(repr=False)
    prober_key: str = field(repr=False)
    extra_keys: tuple[str, ...] = field(default=(), repr=False)
    model: str | None = None
    only: tuple[str, ...] = ()
    fail_on: tuple[str, ...] = ()
    samples: int = 48
    prompt_tokens: int | None = None
    alpha: float = 0.01
    max_requests: int | None = None
    max_tokens: int | None = None
    timeout: float = 60
    victim_sends: int | None = None
    # Only ever used to read the server's status and its model list.
    operator_key: str | None = field(default=None, repr=False)
    public_adapters: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        _check_url(self.url)
        _require(
            all(re.fullmatch(r"[!-~]+", key) for key in self.all_keys),
            "A key is empty, or has a space or a character outside ASCII.",
        )
        _require(
            len(set(self.all_keys)) == len(self.all_keys),
            "The same key was given twice. Each key must belong to a different tenant.",
        )
        _require(set(self.only) <= set(CHECK_NAMES), f"--only takes {', '.join(CHECK_NAMES)}.")
        _require(set(self.fail_on) <= set(FAIL_ON), f"--fail-on takes {', '.join(FAIL_ON)}.")
        _require(
            bool(self.extra_keys) or set(self.only).isdisjoint(COLLUSION_NAMES),
            "The collusion probes need at least one --extra-key.",
        )
        _require(10 <= self.samples <= 5000, "--samples must be from 10 to 5000.")
        _require(
            self.prompt_tokens is None or 32 <= self.prompt_tokens <= 100_000,
            "--prompt-tokens must be from 32 to 100000.",
        )
        _require(
            self.victim_sends is None or 2 <= self.victim_sends <= 1000,
            "--victim-sends must be from 2 to 1000.",
        )
        _require(0 < self.alpha <= 0.1, "--alpha must be above 0 and at most 0.1.")
        _require(0 < self.timeout <= 3600, "--timeout must be above 0 and at most 3600 seconds.")
        _require(
            all(most is None or most > 0 for most in (self.max_requests, self.max_tokens)),
            "--max-requests and --max-tokens must be above 0.",
        )

    @property
    def keys(self) -> tuple[str, ...]:
        return (self.victim_key, self.prober_key, *self.extra_keys)

    @property
    def all_keys(self) -> tuple[str, ...]:
        """The tenants' keys, and the operator's if there is one."""
        return self.keys if self.operator_key is None else (*self.keys, self.operator_key)

    @property
    def request_budget(self) -> int:
        return self.max_requests or REQUESTS_PER_PROBER * (1 + len(self.extra_keys))

    @property
    def token_budget(self) -> int:
        return self.max_tokens or TOKENS_PER_PROBER * (1 + len(self.extra_keys))

    @property
    def root_url(self) -> str:
        """People paste the SDK's base URL, but some routes lie outside its `/v1`."""
        return self.url.rstrip("/").removesuffix("/v1")

    @property
    def wants_collusion(self) -> bool:
        return bool(self.extra_keys) and any(map(self.wants, COLLUSION_NAMES))

    def wants(self, check: str) -> bool:
        if self.only:
            return check in self.only
        return check != COLLEAGUE_CHECK or "end-user" in self.fail_on


def _check_url(text: str) -> None:
    # The URL is never quoted, since a malformed one may hold a secret.
    advice = "The URL must look like https://host:port or https://host:port/v1."
    try:
        url = urlsplit(text)
        has_address = bool((url.hostname or "").encode("idna")) and url.port != 0
    except ValueError:
        raise PrefixWallError(advice) from None
    _require(url.scheme in {"http", "https"} and has_address and text.isprintable(), advice)
    _require(
        not re.search("[@?#]", text),
        "The URL must hold no password, query or fragment, because it is printed in reports.",
    )


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise PrefixWallError(message)
