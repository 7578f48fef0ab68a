"""Finds long common texts that cannot be shared, as each comes after a difference such as a date.

A text's *variants* are the different things that were sent before it. Lengths are in bytes until
a `Spoiler` is made: a token is four bytes when packed, and about as many of text.
"""

import functools
import itertools
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median_low
from typing import NamedTuple

from prefixwall.approvals.digests import TOKEN_BYTES
from prefixwall.suggestions.anchors import pieces

LEAST_TOKENS = 128
_MOST_SPOILERS = 20
# Common pieces are learnt from a sample of this size, and then looked for in all requests.
_SAMPLED_REQUESTS, _SAMPLED_PIECES = 20_000, 2**17
_COMPARED_PAIRS = 9


class Spoiler(NamedTuple):
    # The tokens before the difference, and those in common after it.
    place: int
    common_tokens: int
    # The prefill that is spared if the difference is moved behind the common text.
    saved_tokens: int
    variants: int
    senders: frozenset[bytes]
    # The indexes of two requests that show the difference.
    examples: tuple[int, int]
    # The digest of one piece of the common text.
    piece: bytes


class _Piece(NamedTuple):
    digest: bytes
    # A hash of the text up to its end.
    variant: int
    start: int
    stop: int


class _Run(NamedTuple):
    """A long stretch of one text, all of whose pieces are spoiled."""

    typical: _Piece
    length: int
    start: int
    # Where the text's run before this one stops, or 0.
    after: int


@dataclass(slots=True)
class _Variant:
    request: int
    run: _Run
    senders: set[bytes] = field(default_factory=set)


def find_spoilers(
    texts: Sequence[int],
    senders: Sequence[bytes],
    anchors_of: Callable[[int], bytes],
    common_bytes: Callable[[int, int], int],
    suggest_after: int,
) -> list[Spoiler]:
    """Takes each request's text, by number, and its sender. Those that save most come first.

    `common_bytes` says how far two texts begin alike.
    """
    if not (spoiled := _spoiled_pieces(texts, senders, anchors_of, suggest_after)):
        return []
    runs_of = functools.lru_cache(2**12)(lambda text: [*_runs(anchors_of(text), spoiled)])
    groups: dict[bytes, dict[int, _Variant]] = defaultdict(dict)
    for request, (text, sender) in enumerate(zip(texts, senders, strict=True)):
        for run in runs_of(text):
            group = groups[run.typical.digest]
            group.setdefault(run.typical.variant, _Variant(request, run)).senders.add(sender)
    found = []
    for piece, group in groups.items():
        variants = [*group.values()]
        everyone = frozenset().union(*(each.senders for each in variants))
        if len(variants) < 2 or len(everyone) < suggest_after:
            continue
        # Each sender computes a text until it is approved, and then one more does for all.
        most = suggest_after + 1
        spared = sum(min(len(each.senders), most) for each in variants) - min(len(everyone), most)
        # Far apart in time, since a date changes slowly.
        pairs = zip(variants[:_COMPARED_PAIRS], variants[len(variants) // 2 :], strict=False)
        place, start, examples = median_low(
            (
                max(common_bytes(texts[one.request], texts[other.request]), one.run.after),
                one.run.start,
                (one.request, other.request),
            )
            for one, other in pairs
        )
        length = median_low(each.run.length for each in variants)
        # Otherwise these are different prompts that have a passage in common.
        if start - place <= length:
            place, tokens = place // TOKEN_BYTES, length // TOKEN_BYTES
            found.append(
                Spoiler(place, tokens, spared * tokens, len(variants), everyone, examples, piece)
            )
    return sorted(found, key=lambda each: -each.saved_tokens)[:_MOST_SPOILERS]


def _spoiled_pieces(
    texts: Sequence[int], senders: Sequence[bytes], anchors_of: Callable[[int], bytes], enough: int
) -> dict[bytes, int]:
    """The pieces that enough senders have, in more than one variant, each with its texts' count."""
    sample: dict[int, set[bytes]] = defaultdict(set)
    for request in random.Random(0).sample(range(len(texts)), min(len(texts), _SAMPLED_REQUESTS)):
        sample[texts[request]].add(senders[request])
    seen: dict[bytes, list[tuple[int, int]]] = defaultdict(list)
    left = _SAMPLED_PIECES
    for text in sample:
        # A text that repeats itself is no variant of itself.
        own = {piece.digest: piece.variant for piece in reversed([*_pieces(anchors_of(text))])}
        for digest, variant in own.items():
            seen[digest].append((text, variant))
        if (left := left - len(own)) < 0:
            break
    return {
        digest: len(places)
        for digest, places in seen.items()
        if len({variant for _, variant in places}) > 1
        and len(set().union(*(itertools.islice(sample[text], enough) for text, _ in places)))
        >= enough
    }


def _pieces(anchors: bytes) -> Iterator[_Piece]:
    variant = start = 0
    for digest, stop in pieces(anchors):
        variant = hash((variant, digest))
        yield _Piece(digest, variant, start, stop)
        start = stop


def _runs(anchors: bytes, spoiled: Mapping[bytes, int]) -> Iterator[_Run]:
    after = 0
    for is_spoiled, group in itertools.groupby(_pieces(anchors), lambda p: p.digest in spoiled):
        run = [*group]
        start, stop = run[0].start, run[-1].stop
        if is_spoiled and stop - start >= LEAST_TOKENS * TOKEN_BYTES:
            # The same in each variant, whatever its ends hold, and no passage that many apps use.
            usual = median_low(spoiled[piece.digest] for piece in run)
            typical = next(piece for piece in run if spoiled[piece.digest] == usual)
            yield _Run(typical, stop - start, start, after)
            after = stop
