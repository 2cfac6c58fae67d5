"""The statistics behind `stats`."""

import math
from collections.abc import Iterable

_FEW = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571}
_NORMAL = 1.959964


def interval(mean: float | None, error: float | None, count: int) -> list[float] | None:
    """Student's 95% interval, from a standard error over `count` independent units."""
    if mean is None or error is None or count < 2 or not math.isfinite(error):
        return None
    z, freedom = _NORMAL, count - 1
    quantile = _FEW.get(freedom) or (  # Fisher's expansion, which is within 0.1% from six on
        z
        + (z**3 + z) / (4 * freedom)
        + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
        + (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / (384 * freedom**3)
    )
    return [mean - quantile * error, mean + quantile * error]


def pass_at(k: int, groups: Iterable[tuple[int, int, int]]) -> float | None:
    """The chance that k samples, drawn without replacement, hold a pass.

    `groups` gives the samples, the passes, and how many groups have those. One with under k samples is left out.
    """
    usable = [(1 - math.comb(n - c, k) / math.comb(n, k), count) for n, c, count in groups if n >= k]
    return sum(chance * count for chance, count in usable) / sum(count for _, count in usable) if usable else None
