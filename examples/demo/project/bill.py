def split_bill(cents: int, people: int) -> list[int]:
    """Shares that differ by at most a cent, the larger ones first."""
    return [cents // people] * people
