"""The kinds of upstream."""

from enum import StrEnum


class UpstreamKind(StrEnum):
    VLLM = "vllm"
    SGLANG = "sglang"
    OPENAI = "openai"
    ANTHROPIC = "anthropic"
