from datetime import date

import pytest

from prefixwall.suggestions.display.dates import find_date

DAY = date(2027, 9, 3)


@pytest.mark.parametrize(
    "spelling",
    [
        *("2027-09-03", "2027-09-03T08:00:00Z", "2027/9/3", "20270903", "2027年9月3日"),
        *("03/09/2027", "9/3/2027", "9/3/27", "3.9.2027", "3. 9. 2027", "03-Sep-2027"),
        *("03 Sep 2027", "3rd of September, 2027", "3. September 2027", "3 Sept. 2027"),
        *("September 3rd, 2027", "SEP 03 2027", "Friday, September 3", "Fri Sep  3 08:00:00 2027"),
    ],
)
def test_the_usual_spellings_are_found_with_the_cut_that_leaves_them_out(spelling):
    assert find_date(["Be brief. ", f"It is {spelling[:3]}", f"{spelling[3:]}. Go."], DAY) == 16


@pytest.mark.parametrize(
    "text",
    [
        *("2027-09-30", "2026-09-03", "13/09/2027", "120270903", "September 2027"),
        *("September 30, 2027", "September 3, 1999", "September 3rd, 1999", "3 Sep. 1999"),
        *("23 September 2027", "3 separate steps"),
    ],
)
def test_other_dates_are_not(text):
    assert find_date([text], DAY) is None
