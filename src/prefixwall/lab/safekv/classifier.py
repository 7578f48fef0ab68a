"""Finds personal data in a text: with patterns first, and with a model if they find none."""

import functools
import os
import re
import time
from collections.abc import Iterable
from typing import Any

from prefixwall.errors import PrefixWallError

PII_MODEL = "dslim/bert-base-NER"

# Personal data and credentials that have a fixed shape. Every repeat is bounded, so that no text
# makes a search slower than linear.
PATTERNS = {
    name: re.compile(pattern)
    for name, pattern in {
        "e-mail address": r"\b[\w.+-]{1,64}@(?:[\w-]{1,63}\.){1,8}[A-Za-z]{2,24}\b",
        "international phone number": r"\+\d(?:[ ()-]{0,2}\d){7,14}\b",
        "US phone number": r"(?:\(\d{3}\) ?|\b\d{3}[ .-])\d{3}[ .-]\d{4}\b",
        "social security number": r"\b\d{3}-\d\d-\d{4}\b",
        "payment card": r"(?<![\d.])[2-6]\d{3}(?:[ -]?\d){11,12}\b",
        "IBAN": r"\b[A-Z]{2}\d\d(?: ?[A-Z\d]{4}){3,7}",
        "IP address": r"(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}\b",
        "date of birth": r"(?i)\b(?:born(?: on)?|date of birth|dob)\b\D{0,16}\d",
        "document number": r"(?i)\b(?:passport|licen[cs]e|account) (?:number|no\.)\D{0,12}\d{5}",
        "API key": r"\b(?:sk-|sk_live_|gh[pos]_|xox[bp]-|AKIA|AIza|eyJ)[\w-]{16}",
        "private key": r"-----BEGIN [A-Z ]{0,24}PRIVATE KEY",
        "password": r"(?i)\b(?:pass(?:word|phrase|code)|api[ _-]?key)(?: is | ?[:=] ?)\S{6}",
    }.items()
}

# A general model of names also labels these. They describe no person, and most prompts have one.
_NOT_PERSONAL = ["O", "ORG", "MISC"]
_MIN_SCORE = 0.5
# A long text is read in windows that overlap by this many tokens, so each name is once seen whole.
_WINDOW_OVERLAP = 32
_MAX_WINDOW = 512


class Classifier:
    """Remembers nothing but its costs, so replicas can share one."""

    def __init__(self, model: str = PII_MODEL) -> None:
        self.model = model
        self._pattern_seconds = self._model_seconds = 0.0
        self._texts = self._flagged_by_patterns = self._flagged_by_model = 0

    def first_finding(self, text: str, start: int = 0, stop: int | None = None) -> int | None:
        """Where personal data begins that reaches into `text[start:stop]`. The rest is context."""
        self._texts += 1
        if (found := self.by_patterns(text, start, stop)) is not None:
            self._flagged_by_patterns += 1
        elif (found := self.by_model(text, start, stop)) is not None:
            self._flagged_by_model += 1
        return found

    def by_patterns(self, text: str, start: int = 0, stop: int | None = None) -> int | None:
        began = time.process_time()
        spans = [match.span() for pattern in PATTERNS.values() for match in pattern.finditer(text)]
        self._pattern_seconds += time.process_time() - began
        return _first(spans, start, len(text) if stop is None else stop)

    def by_model(self, text: str, start: int = 0, stop: int | None = None) -> int | None:
        tag = _load(self.model)
        began = time.process_time()
        spans = [(hit["start"], hit["end"]) for hit in tag(text) if hit["score"] >= _MIN_SCORE]
        self._model_seconds += time.process_time() - began
        return _first(spans, start, len(text) if stop is None else stop)

    def costs(self) -> dict[str, float]:
        """Totals so far. Seconds are CPU time, and leave out loading the model."""
        return {
            "seconds": self._pattern_seconds + self._model_seconds,
            "pattern_seconds": self._pattern_seconds,
            "model_seconds": self._model_seconds,
            "texts": self._texts,
            "flagged_by_patterns": self._flagged_by_patterns,
            "flagged_by_model": self._flagged_by_model,
        }


def _first(spans: Iterable[tuple[int, int]], start: int, stop: int) -> int | None:
    return min((begin for begin, end in spans if begin < stop and end > start), default=None)


@functools.cache
def _load(model: str) -> Any:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        import torch  # noqa: F401  Without it transformers imports, and fails later.
        from transformers import AutoModelForTokenClassification, AutoTokenizer, pipeline
        from transformers.utils.logging import disable_progress_bar
    except ImportError:
        raise PrefixWallError(
            "The SafeKV baseline runs a PII model. Install what it needs: "
            "pip install torch transformers"
        ) from None
    disable_progress_bar()
    remedy = f"Give --pii-model a token-classification model or its folder, such as {PII_MODEL}."
    try:
        network, loaded = AutoModelForTokenClassification.from_pretrained(
            model, output_loading_info=True
        )
        tokenizer = AutoTokenizer.from_pretrained(model)
    except (OSError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise PrefixWallError(
            f"Could not load the PII model {model!r}: {reason} {remedy}"
        ) from None
    # transformers fills a missing head with random weights, whose verdicts would look like results.
    if loaded["missing_keys"]:
        raise PrefixWallError(f"{model} was not trained to label tokens. {remedy}")
    tokenizer.model_max_length = min(tokenizer.model_max_length, _MAX_WINDOW)
    return pipeline(
        "token-classification",
        model=network,
        tokenizer=tokenizer,
        device="cpu",
        aggregation_strategy="simple",
        ignore_labels=_NOT_PERSONAL,
        stride=_WINDOW_OVERLAP,
    )
