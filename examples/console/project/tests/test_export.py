from ledger.export import to_csv
from ledger.invoice import Invoice, Line


def test_a_comma_in_a_name_is_quoted():
    invoice = Invoice("Nuts, Bolts & Co", 0, [Line("Nut", 5)])
    assert to_csv([invoice]) == 'customer,total\n"Nuts, Bolts & Co",5\n'
