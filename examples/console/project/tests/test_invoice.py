from ledger.invoice import Invoice, Line


def test_an_empty_invoice_costs_nothing():
    assert Invoice("Ada", 19).total == 0


def test_quantities_multiply():
    assert Invoice("Ada", 0, [Line("Pen", 250, 4)]).total == 1000


def test_half_a_cent_of_tax_rounds_up():
    assert Invoice("Ada", 19, [Line("Pen", 250)]).tax == 48


def test_tax_is_rounded_once_for_the_whole_invoice():
    assert Invoice("Ada", 19, [Line("Clip", 7)] * 10).tax == 13
