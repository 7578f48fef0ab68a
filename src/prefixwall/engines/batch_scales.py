"""Refuses a model that quantizes a whole batch's activations with one scale.

That scale follows the batch's largest value, so each request's logprobs tell of its neighbours'
tokens. The checkpoint, the flags and the hardware all decide whether a layer works that way. So
each engine's worker looks at the layers that it has loaded.
"""

import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from prefixwall.config import CONFIG_VARIABLE
from prefixwall.engines.findings import Finding, Risk, Status, require_none_refused

_SUBJECT = "Quantization"
_HARM = "one activation scale for a whole batch, so one tenant's logprobs tell of another's tokens."


def refuse_batch_scales(layers: Sequence[str], remedy: str) -> None:
    """`layers` names those that take one scale over a batch."""
    if not layers:
        return
    from prefixwall.config.reading import parse_config, read_config_text

    path = Path(os.environ[CONFIG_VARIABLE])
    text = f"gives {len(layers)} of the model's layers, such as {layers[0]}, {_HARM} {remedy}"
    finding = Finding(Status.REFUSED, _SUBJECT, text, Risk.BATCH_SCALES)
    require_none_refused([finding], parse_config(read_config_text(path), path).accept_risks)


def inspect_batch_scales(accept_risks: Collection[str]) -> Iterator[Finding]:
    """Only a worker sees the layers. So once this risk is accepted, it counts as taken."""
    if Risk.BATCH_SCALES in accept_risks:
        yield Finding(Status.REFUSED, _SUBJECT, f"may take {_HARM}", Risk.BATCH_SCALES)
    else:
        text = "is checked as the model loads. One activation scale for a whole batch is refused."
        yield Finding(Status.PROTECTED, _SUBJECT, text)
