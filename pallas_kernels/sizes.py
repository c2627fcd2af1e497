"""Arithmetic on the sizes of tiles."""


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def power_of_two_within(size: int, low: int, high: int) -> int:
    """The largest power of two up to `size`, clamped between `low` and `high`."""
    return min(max(1 << (max(size, 1).bit_length() - 1), low), high)


def power_of_two_covering(size: int, low: int, high: int) -> int:
    """The smallest power of two from `size` on, clamped between `low` and `high`."""
    return power_of_two_within(2 * size - 1, low, high)
