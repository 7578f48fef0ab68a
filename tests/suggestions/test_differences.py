import random

from prefixwall.suggestions.display.differences import ADDED, REMOVED, NearCopies, compare, lines

RULES = [f"Rule {number}: be kind to everyone." for number in range(60)]


def changes(old, new):
    return [(each.sign, each.text) for each in lines(compare(old, new)) if each.sign in "+-"]


def test_nothing_that_differs_is_left_out():
    chance = random.Random(0)
    words = [*RULES, *["\n", "\n", " ", "a", ". ", "。"] * 10]
    for _ in range(300):
        old = chance.choices(words, k=chance.randrange(120))
        new = list(old)
        for _ in range(chance.randrange(6)):
            start = chance.randrange(len(new) + 1)
            new[start : start + chance.randrange(9)] = chance.choices(old or words, k=3)
        old, new = "".join(old), "".join(new)

        stretches = compare(old, new)

        assert "".join(each.text for each in stretches if each.sign != ADDED) == old
        assert "".join(each.text for each in stretches if each.sign != REMOVED) == new
        assert all(new.startswith(s.text, s.position) for s in stretches if s.sign != REMOVED)


def test_a_long_line_is_compared_by_its_sentences():
    old = " ".join(RULES)

    assert changes(old, old.replace("30: be kind", "30: be rude")) == [
        ("-", " Rule 30: be kind to everyone."),
        ("+", " Rule 30: be rude to everyone."),
    ]


def test_a_moved_line_and_characters_that_draw_nothing_are_shown():
    old = "\n".join([*RULES, ""])

    assert changes(old, "\n".join([*RULES[1:], RULES[0], ""])) == [("-", RULES[0]), ("+", RULES[0])]
    assert changes("a\nb\n", "a \nb\u200b\n")[2:] == [("+", r"a\x20"), ("+", r"b\u200b")]


def test_the_nearest_original_is_taken_and_an_unrelated_one_is_not():
    near = NearCopies([("half", "\n".join(RULES[:40])), ("most", "\n".join(RULES[:55]))])

    assert near.find("\n".join(RULES))[0] == "most"
    assert near.find("\n".join([RULES[0], *(rule.upper() for rule in RULES)])) is None
    assert near.find("") is None


def test_long_texts_that_difflib_cannot_finish_are_compared():
    numbers = range(50_000)
    old = "".join(f"{number}\n\n" for number in numbers)
    new = "".join(f"{number}\nx\n" for number in numbers)

    assert sum(each.sign == ADDED for each in compare(old, new)) == len(numbers)
