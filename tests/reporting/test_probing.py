from prefixwall.lab.strategies import chain
from prefixwall.reporting.probing import STREAK, ProbeWatch


def test_guess_after_guess_is_reported_once_and_ordinary_traffic_never():
    watch = ProbeWatch()

    guesses = [watch.suspects("p", b"p", chain(["t", n]), 70, n) for n in range(3 * STREAK)]
    questions = [
        watch.suspects("q", b"q", chain(["t", n]), 70 + n * 37 % 90, n) for n in range(200)
    ]
    repeats = [watch.suspects("r", b"r", chain("tt"), 70, n) for n in range(200)]

    assert [n for n, suspect in enumerate(guesses) if suspect] == [STREAK - 1]
    assert not any(questions + repeats)
