"""Integer arithmetic that is exact at any size."""


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
