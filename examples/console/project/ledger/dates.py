"""When an invoice is due."""

from datetime import date


def due_date(issued: date, months: int = 1) -> date:
    year, month = divmod(issued.year * 12 + issued.month - 1 + months, 12)
    return issued.replace(year=year, month=month + 1)
