from datetime import date

from ledger.dates import due_date


def test_december_leads_into_january():
    assert due_date(date(2026, 12, 5)) == date(2027, 1, 5)


def test_the_end_of_a_month_stays_in_the_next_month():
    assert due_date(date(2027, 1, 31)) == date(2027, 2, 28)


def test_a_leap_year_has_one_more_day():
    assert due_date(date(2028, 1, 31)) == date(2028, 2, 29)
