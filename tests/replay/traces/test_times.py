import pytest

from prefixwall.errors import PrefixWallError

# 2026-03-01 at 00:00 UTC.
MARCH = 1_772_323_200


def at(*moments):
    return [{"tenant": "a", "timestamp": moment, "hash_ids": [1]} for moment in moments]


@pytest.mark.parametrize(
    "text",
    [
        "2026.03.01 00:00",
        "1 March 2026",
        "Mar 1, 2026, 12:00:00 AM",
        "01-Mar-2026 01:00 +01:00",
        "Sun Mar  1 00:00:00 UTC 2026",
        "Sun Mar 01 2026 01:00:00 GMT+0100",
    ],
)
def test_a_date_that_can_mean_only_one_moment_is_read(read, text):
    assert read(at(text)).seconds == [MARCH]


@pytest.mark.parametrize(
    "text",
    [
        "01/03/2026",
        "Sun 1.3.2026 00:00",
        "01-Mar-26",
        "1 March",
        "12:30",
        "1,5",
        "2026-03-01 00:00 CST",
        "0001-01-01T00:00:00Z",
        "inf",
    ],
)
def test_no_part_of_a_date_is_guessed(read, text):
    with pytest.raises(PrefixWallError, match="line 1: the timestamp"):
        read(at(text))


def test_a_zero_in_the_first_record_does_not_change_how_the_others_are_read(read):
    assert read(at(0, MARCH, MARCH + 1)).seconds == [0, MARCH, MARCH + 1]


def test_an_exponent_is_refused_only_where_it_has_rounded_a_date(read):
    assert read(at("1.5E+03")).seconds == [1.5]
    with pytest.raises(PrefixWallError, match="rounded number"):
        read(at("1.77232E+12"))
