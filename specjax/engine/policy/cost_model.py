"""Predicts a round's duration from its draft shape and its live rows, by timing earlier rounds.

A row is a token in the target's pass. The model is

    seconds = (fixed_rows + rows) * exp(pace + excess[shape, rows])

`pace` follows the machine's drifting speed, which all sizes share. `excess` is learned at a fixed
set of row counts, the knots, and interpolated between them.
"""

import bisect
import math

import numpy as np

# Every row count up to 8, and then four for each doubling.
_KNOTS = (*range(1, 8), *(2**power * n for power in range(1, 18) for n in (4, 5, 6, 7)))
_KNOT_INDICES = np.arange(len(_KNOTS))
# The weight of one knot's timings in another knot's estimate.
_NEARNESS = 0.1 ** np.abs(_KNOT_INDICES[:, None] - _KNOT_INDICES)
# Before any timing, reading the weights is taken to cost as much as this many rows, on a CPU.
_LEAST_FIXED_ROWS = 8
# A knot's estimate is a running mean of at most this many timings.
_MAX_TIMINGS = 12
# With this many timings, a knot's estimate is trusted.
_TRUSTED_TIMINGS = 3
# Each `review` multiplies the counts of timings by this, so that old timings lose weight.
_DECAY = 0.95
# A size that has not been timed lately looks this much cheaper, so that the policy tries it.
_OPTIMISM = 0.06
# The largest slowdown that one timing can show, as a logarithm. A much slower round is more likely
# due to other work on the machine than to its size.
_MAX_ERROR = 0.2
# The share of a trusted knot's error that is put down to a change of pace.
_PACE_SHARE = 0.3


class RoundCosts:
    """The cost model. A `shape` is the index of a draft shape."""

    def __init__(self, shapes: int, free_rows: int = 0) -> None:
        self._fixed_rows = max(free_rows, _LEAST_FIXED_ROWS)
        self._pace = 0.0
        self._excess = np.zeros((shapes, len(_KNOTS)))
        self._timings = np.zeros((shapes, len(_KNOTS)))  # how many, with old ones decayed
        self._smoothed = np.zeros((shapes, len(_KNOTS)))  # `_excess`, averaged over nearby knots

    def known(self, shape: int) -> bool:
        """Whether a round of this shape has been timed."""
        return bool(self._timings[shape].any())

    def record(self, shape: int, rows: int, seconds: float) -> None:
        knot = (shape, bisect.bisect(_KNOTS, rows) - 1)
        timings = self._timings[knot]
        is_timed = timings >= 1
        is_trusted = timings >= _TRUSTED_TIMINGS
        expected = self._excess[knot] if is_timed else self._smoothed[knot]
        error = math.log(max(seconds, 1e-9) / (self._fixed_rows + rows)) - self._pace - expected
        if is_timed:
            error = min(error, _MAX_ERROR)
        if is_trusted:
            self._pace += _PACE_SHARE * error
            error *= 1 - _PACE_SHARE
        # Noise only slows a round, so until a knot is trusted, a faster timing replaces its mean.
        if not is_timed or (not is_trusted and error < 0):
            self._excess[knot] = expected + error
        else:
            self._excess[knot] = expected + error / (timings + 1)
        self._timings[knot] = min(timings + 1, _MAX_TIMINGS)

    def review(self) -> None:
        """Decays the timings, and updates the estimates that `seconds` gives."""
        self._timings[self._timings > 1e-3] *= _DECAY
        weights = np.minimum(self._timings, _TRUSTED_TIMINGS)
        self._smoothed = (weights * self._excess) @ _NEARNESS / (weights @ _NEARNESS + 1e-200)

    def seconds(self, shape: int, rows: np.ndarray | float, hopeful: bool = False) -> np.ndarray:
        """A round's predicted duration. If `hopeful`, sizes with few timings get a discount."""
        excess = self._smoothed[shape]
        if hopeful:
            excess = excess - _OPTIMISM / (1 + self._timings[shape])
        return (self._fixed_rows + rows) * np.exp(self._pace + np.interp(rows, _KNOTS, excess))
