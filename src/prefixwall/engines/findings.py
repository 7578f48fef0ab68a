"""What a check says of one setting, for any engine."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from enum import StrEnum
from typing import Any, NamedTuple

from prefixwall.errors import PrefixWallError


class Status(StrEnum):
    PROTECTED = "protected"
    EXPOSED = "not protected"
    REFUSED = "refused"


class Risk(StrEnum):
    """The refusals that `accept_risks` can overrule, by these names, which never change.

    A setting that would bypass the key check or the isolation of the prefix cache has no name.
    """

    BATCH_SCALES = "batch-scales"
    DEMO_TOOLS = "demo-tools"
    GRAMMAR_FILES = "grammar-files"
    KV_EVENTS = "kv-events"
    MEDIA_CACHE = "media-cache"
    MEDIA_OPTIONS = "media-options"
    PREFIX_SCHEDULING = "prefix-scheduling"
    PROMPT_DUMPS = "prompt-dumps"
    PROMPT_LOGS = "prompt-logs"
    REMOTE_ENCODERS = "remote-encoders"
    REQUEST_TEMPLATES = "request-templates"
    SHARED_DRAFTS = "shared-drafts"
    TOKENIZER_CACHE = "tokenizer-cache"


class Finding(NamedTuple):
    status: Status
    subject: str
    text: str
    risk: Risk | None = None


class Reason(NamedTuple):
    """Why a setting is refused."""

    text: str
    risk: Risk | None = None


NO_HTTP = Reason("bypasses the HTTP server, and so every tenant check.")
OWN_KEYS = Reason("would turn tenants' keys away; PrefixWall checks keys itself.")
LOGS_PROMPTS = Reason("writes prompts or outputs to the log.", Risk.PROMPT_LOGS)
RUNS_TEMPLATES = Reason("runs tenants' Jinja code in the API process.", Risk.REQUEST_TEMPLATES)
RUNS_DEMO_TOOLS = Reason("runs code that a tenant has the model write. Remove it.", Risk.DEMO_TOOLS)
# The tokenizer library that both engines can use reads these itself.
TOKENIZER_CACHES = dict.fromkeys(
    ("FASTOKENS_INPUT_CACHE", "FASTOKENS_SEGMENT_CACHE"),
    Reason("caches tokenized prompts for all tenants.", Risk.TOKENIZER_CACHE),
)
FASTOKENS = Reason(
    "uses a tokenizer whose cache of words is common to all tenants.", Risk.TOKENIZER_CACHE
)
TRACES = "sends every request's timing to a collector. Keep tenants away from it."
TOOL_SERVER = "gets what tenants' requests send to tools, and cannot tell tenants apart."
DEBUG_LOG = "may write parts of requests to the log."


def overrule(findings: Iterable[Finding], accept_risks: Collection[str]) -> list[Finding]:
    """An accepted refusal becomes an exposure. Any other that could be accepted says how."""
    if problems := unknown_risks(accept_risks):
        raise PrefixWallError("\n".join(problems))

    def judge(finding: Finding) -> Finding:
        if finding.risk is None:
            return finding
        if finding.risk in accept_risks:
            text = f'{finding.text} Accepted as "{finding.risk}" in accept_risks.'
            return finding._replace(status=Status.EXPOSED, text=text)
        names = ", ".join(f'"{name}"' for name in sorted({*accept_risks, finding.risk}))
        text = f"{finding.text} To start anyway, put accept_risks = [{names}] atop the config."
        return finding._replace(text=text)

    return [*map(judge, findings)]


def unknown_risks(names: Collection[str]) -> list[str]:
    known = ", ".join(Risk)
    return [
        f'accept_risks: "{name}" is not the name of a risk. The names are {known}.'
        for name in sorted({*names} - {*Risk})
    ]


def require_none_refused(
    findings: Iterable[Finding], accept_risks: Collection[str] = ()
) -> list[Finding]:
    """Returns the findings whose risk is accepted."""
    judged = overrule(findings, accept_risks)
    if refused := [finding for finding in judged if finding.status is Status.REFUSED]:
        reasons = "".join(f"\n  {finding.subject}: {finding.text}" for finding in refused)
        raise PrefixWallError(f"Refusing to start:{reasons}")
    return [finding for finding in judged if finding.risk]


def refused_flags(args: Any, reasons: Mapping[str, Reason]) -> Iterator[Finding]:
    for name, (text, risk) in reasons.items():
        if getattr(args, name, None):
            yield Finding(Status.REFUSED, flag(name), f"{text} Remove it.", risk)


def refused_variables(env: Mapping[str, str], reasons: Mapping[str, Reason]) -> Iterator[Finding]:
    for name, (text, risk) in reasons.items():
        if env.get(name, "").strip().lower() not in ("", "0", "false"):
            yield Finding(Status.REFUSED, name, f"{text} Unset it.", risk)


def exposing_flags(args: Any, texts: Mapping[str, str]) -> Iterator[Finding]:
    for name, text in texts.items():
        if (value := getattr(args, name, None)) and value != "off":
            yield Finding(Status.EXPOSED, flag(name), text)


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def parse_release(version: str) -> tuple[int, int]:
    match = re.match(r"v?(\d+)\.(\d+)", version)
    return (int(match[1]), int(match[2])) if match else (0, 0)
