"""The choices that `prefixwall replay` offers. Light to import, since every command loads them."""

from enum import StrEnum


class Routing(StrEnum):
    ROUND_ROBIN = "round-robin"
    TENANT = "tenant"
    CONVERSATION = "conversation"
    CACHE_AWARE = "cache-aware"


class Share(StrEnum):
    PROMPT = "prompt"
    PREAMBLE = "preamble"


class CacheScope(StrEnum):
    POOLED = "pooled"
    TENANT = "tenant"
    USER = "user"
    REQUEST = "request"


class Baseline(StrEnum):
    SAFEKV = "safekv"


class TimeUnit(StrEnum):
    SECONDS = "s"
    MILLISECONDS = "ms"
    MICROSECONDS = "us"
    NANOSECONDS = "ns"
