from bill import split_bill


def test_an_even_bill():
    assert split_bill(900, 3) == [300, 300, 300]


def test_no_cent_is_lost():
    assert split_bill(1000, 3) == [334, 333, 333]
