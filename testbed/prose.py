"""Seeded text with no line breaks, which does not repeat itself."""

import random

_WORDS = "the a train ticket refund answer only when never ask for polite short and seat is".split()  # noqa: SIM905


def prose(seed, length):
    return " ".join(random.Random(seed).choices(_WORDS, k=length))[:length]
