"""What a round costs, by its shape and its number of live rows, learned from those that ran."""

import bisect
import math

import numpy as np

# Timings are pooled at these numbers of rows: each up to 8, then four to each doubling.
_KNOTS = (*range(1, 8), *(2**power * n for power in range(1, 18) for n in (4, 5, 6, 7)))
_PLACES = np.arange(len(_KNOTS))
_NEARNESS = 0.1 ** np.abs(_PLACES[:, None] - _PLACES)
# Before any timing, reading the weights is taken to cost as much as this many rows.
_FIXED_ROWS = 8
_MEMORY, _TRUSTED, _FADING = 12, 3, 0.95
# A size that has not been timed lately looks this much cheaper, so that it is tried.
_OPTIMISM = 0.06
# A slow round is more often the machine's fault than the size's.
_WORST_SURPRISE = 0.2


class RoundCosts:
    """Works in logarithms. The machine's drifting pace is tracked apart, as all sizes share it."""

    def __init__(self, shapes: int) -> None:
        self._pace = 0.0
        self._excess = np.zeros((shapes, len(_KNOTS)))  # over the guess that _FIXED_ROWS gives
        self._timings = np.zeros((shapes, len(_KNOTS)))
        self._smoothed = np.zeros((shapes, len(_KNOTS)))

    def known(self, shape: int) -> bool:
        return bool(self._timings[shape].any())

    def record(self, shape: int, rows: int, seconds: float) -> None:
        at = shape, bisect.bisect(_KNOTS, rows) - 1
        timings = self._timings[at]
        expected = (self._excess if timings >= 1 else self._smoothed)[at]
        surprise = math.log(max(seconds, 1e-9) / (_FIXED_ROWS + rows)) - self._pace - expected
        if timings >= 1:
            surprise = min(surprise, _WORST_SURPRISE)
        if timings >= _TRUSTED:
            self._pace += 0.3 * surprise
            surprise *= 0.7
        # Noise only slows a round, so among the first few the fastest counts.
        replaces = timings < 1 or (timings < _TRUSTED and surprise < 0)
        self._timings[at] = min(timings + 1, _MEMORY)
        self._excess[at] = expected + surprise / (1 if replaces else timings + 1)

    def review(self) -> None:
        """Lets the timings age, and brings `seconds` up to date."""
        self._timings[self._timings > 1e-3] *= _FADING
        weights = np.minimum(self._timings, _TRUSTED)
        self._smoothed = (weights * self._excess) @ _NEARNESS / (weights @ _NEARNESS + 1e-200)

    def seconds(self, shape: int, rows: np.ndarray | float, hopeful: bool = False) -> np.ndarray:
        excess = self._smoothed[shape] - hopeful * _OPTIMISM / (1 + self._timings[shape])
        return (_FIXED_ROWS + rows) * np.exp(self._pace + np.interp(rows, _KNOTS, excess))
