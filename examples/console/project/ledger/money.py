"""Amounts, in whole cents."""


def percent_of(cents: int, percent: float) -> int:
    return int(cents * percent / 100)


def format_amount(cents: int) -> str:
    return f"{cents // 100:,}.{cents % 100:02}"
