from ledger.money import format_amount


def test_thousands_are_grouped():
    assert format_amount(123_456) == "1,234.56"


def test_a_refund_keeps_its_cents():
    assert format_amount(-150) == "-1.50"
