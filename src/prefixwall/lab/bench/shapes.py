"""The requests of each workload: our five after the paper, `apps`, and those of a CSV file."""

import csv
import random
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from prefixwall.errors import PrefixWallError
from prefixwall.lab.bench.templates import Corpus

# For each of the paper's workloads, the share of a user's requests whose template is common to all
# users. Each user sends each common template once.
BETWEEN_USERS = {"1": 0.0, "2": 0.25, "3": 0.5, "4": 0.75, "5": 1.0}
APPS = "apps"
# The user who probes, and is left out of the figures. It takes the server's last tenant.
PROBER = -1

_VALUES_PER_USER = 2
_PROBED_TEMPLATES = 5
_APPS_HEADER = (
    "The conversation below is served by an automated assistant. It follows the instructions of "
    "the application first and those of the user second, keeps to the language of the question, "
    "and says so when it does not know an answer.\n\n"
)


class Call(NamedTuple):
    """One request: a chat if it has a system prompt, and else a raw prompt."""

    user: int
    prompt: str
    system: str = ""


def templates_needed(users: int, requests: int) -> int:
    return requests + users * _own_templates(requests)


def paper_workload(name: str, corpus: Corpus, users: int, requests: int, seed: int) -> list[Call]:
    rng = random.Random(f"{name} {seed}")
    templates = rng.sample(corpus.templates, templates_needed(users, requests))
    common = round(BETWEEN_USERS[name] * requests)
    own = _own_templates(requests)
    calls, popularity = [], Counter[int]()
    for user in range(users):
        first_own = requests + user * own
        chosen = [
            *range(common),
            *rng.choices(range(first_own, first_own + own), k=requests - common),
        ]
        popularity.update(chosen)
        for number in chosen:
            values = random.Random(f"{user} {rng.randrange(_VALUES_PER_USER)} {number}")
            calls.append(Call(user, templates[number].fill(corpus.words, values)))
    popular = [templates[number] for number, _ in popularity.most_common(_PROBED_TEMPLATES)]
    calls += (Call(PROBER, rng.choice(popular).fill(corpus.words, rng)) for _ in range(requests))
    rng.shuffle(calls)
    return calls


def apps_workload(
    system_prompts: Sequence[str], questions: Sequence[str], users: int, seed: int
) -> list[Call]:
    """System prompts of Zipf popularity behind one header, and a new question in each request."""
    rng = random.Random(f"{APPS} {seed}")
    weights = [1 / rank for rank in range(1, len(system_prompts) + 1)]
    calls = [
        Call(number % users, question, _APPS_HEADER + rng.choices(system_prompts, weights)[0])
        for number, question in enumerate(questions)
    ]
    rng.shuffle(calls)
    return calls


def csv_workload(file: Path, requests: int | None = None) -> list[Call]:
    """The rows of a file of the paper's authors, in order, up to `requests` for each user."""
    calls, numbers, sent = [], dict[str, int](), Counter[str]()
    try:
        with file.open(encoding="utf-8-sig") as lines:
            for user, sentence in _csv_rows(file, lines):
                sent[user] += 1
                if requests is None or sent[user] <= requests:
                    calls.append(Call(numbers.setdefault(user, len(numbers)), sentence))
    except OSError as error:
        raise PrefixWallError(f"{file}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise PrefixWallError(f"{file}: not UTF-8. Save it as CSV in that encoding.") from None
    if not calls:
        raise PrefixWallError(f"{file}: needs the header user_id,sentence and rows below it.")
    return calls


def _csv_rows(file: Path, lines: Iterator[str]) -> Iterator[tuple[str, str]]:
    def names(cells: Sequence[str]) -> list[str]:
        return [re.sub(r"[\W_]", "", cell).lower() for cell in cells]

    candidates = ((n, line, mark) for n, line in enumerate(lines, 1) for mark in ",;\t|")
    for header_line, line, separator in candidates:  # noqa: B007 (read after the loop)
        if {"userid", "sentence"} <= set(columns := names(line.split(separator))):
            break
    else:
        return
    user, sentence = columns.index("userid"), columns.index("sentence")
    named = {place for place, name in enumerate(columns) if name}
    is_padded = f"{separator} " in line
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=is_padded, strict=True)
    try:
        for cells in rows:
            filled = {place for place, cell in enumerate(cells) if cell.strip()}
            if not filled or names(cells) == columns:
                continue
            if not {user, sentence} <= filled <= named:
                raise csv.Error("a row needs a user_id and one sentence")
            yield cells[user].strip(), cells[sentence]
    except csv.Error as error:
        raise PrefixWallError(
            f"{file}, line {header_line + rows.line_num}: {error}. Put a sentence that holds "
            f"{separator!r} or a line break in double quotes, and double the quotes inside it."
        ) from None


def _own_templates(requests: int) -> int:
    return max(1, requests // 10)
