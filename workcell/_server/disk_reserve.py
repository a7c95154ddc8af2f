"""The room that is kept free on a data disk, by all that write there."""

MIN_RESERVE_BYTES = 4 * 1024 * 1024
MAX_RESERVE_BYTES = 256 * 1024 * 1024


def default_reserve(disk_bytes: int) -> int:
    return min(max(disk_bytes // 16, MIN_RESERVE_BYTES), MAX_RESERVE_BYTES)
