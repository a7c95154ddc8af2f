"""Invoices as CSV, for the accountant."""

from ledger.invoice import Invoice


def to_csv(invoices: list[Invoice]) -> str:
    rows = [("customer", "total"), *((each.customer, str(each.total)) for each in invoices)]
    return "".join(",".join(row) + "\n" for row in rows)
