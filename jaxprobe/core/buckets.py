"""Padded lengths. Each is one compilation, and each padded token is lost speed."""


def _round_up(count: int, smallest_step: int, steps_per_doubling: int) -> int:
    step = max(smallest_step, (1 << max(count - 1, 1).bit_length() - 1) // steps_per_doubling)
    return -(-count // step) * step


def length_bucket(count: int) -> int:
    """Whole prompts: steps of 8 up to 128, then of at most 12.5%."""
    return _round_up(count, 8, 8)


def suffix_bucket(count: int) -> int:
    """The suffix that a sweep runs hundreds of times: steps of 2 up to 64, then of at most 6.25%."""
    return 1 if count == 1 else _round_up(count, 2, 16)


def coarse_bucket(count: int) -> int:
    """Lengths of which one job has many: 1, 2, steps of 4 up to 32, then of at most 25%."""
    return count if count <= 2 else _round_up(count, 4, 4)
