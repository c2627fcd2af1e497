"""Predicts a round's duration from its draft shape and its live rows, by timing earlier rounds.

A row is a token in the target's pass. With x = log(fixed_rows + rows), the model is

    log(seconds) = x + pace + offset[shape] + slope[shape] * x + curve(x)

`pace` follows the machine's drifting speed, and `curve` is a smooth function that all shapes share.
A Kalman filter estimates them together. One more row costs far less than timings vary, so if each
number of rows had an estimate of its own, drafts would be trimmed to whichever had been lucky.
"""

import math

import numpy as np

# Before any timing, reading the weights is taken to cost as much as this many rows, on a CPU.
_LEAST_FIXED_ROWS = 16
# The curve is a line plus bumps, which lie this far apart and are as wide.
_BUMP_WIDTH = 0.12
_BUMPS = 48

# Standard deviations, in the logarithm of seconds. First, of each part before any timing.
_PACE_PRIOR = 10.0
_OFFSET_PRIOR = 0.5
_SLOPE_PRIOR = 0.1
_LINE_PRIOR = 0.4
_BUMP_PRIOR = 0.04
# Of their change from one round to the next.
_PACE_DRIFT = 0.025
_OFFSET_DRIFT = 0.002
_BUMP_DRIFT = 0.0005
# Of one timing.
_NOISE = 0.06
# A round that is slower than expected by more than this many deviations counts for less, since
# other work on the machine is the likelier cause.
_USUAL_ERROR = 1.5


class RoundCosts:
    """The cost model. A `shape` is the index of a draft shape."""

    def __init__(self, shapes: int, free_rows: int = 0) -> None:
        self._shapes = shapes
        self._fixed_rows = max(free_rows, _LEAST_FIXED_ROWS)
        self._bumps = math.log(self._fixed_rows) + _BUMP_WIDTH * np.arange(_BUMPS)
        self._pivot = 0.0  # the x of the first timing, about which the slopes turn
        self._timed_shapes: set[int] = set()
        self._terms_by_size: dict[tuple[int, int], np.ndarray] = {}

        # The order of the parts is that of `_terms`.
        counts = [1, shapes, shapes, 1, _BUMPS]
        priors = [_PACE_PRIOR, _OFFSET_PRIOR, _SLOPE_PRIOR, _LINE_PRIOR, _BUMP_PRIOR]
        drifts = [_PACE_DRIFT, _OFFSET_DRIFT, 0, 0, _BUMP_DRIFT]
        self._estimate = np.zeros(sum(counts))
        self._covariance = np.diag(np.repeat(priors, counts) ** 2)
        self._drift = np.diag(np.repeat(drifts, counts) ** 2)

    def known(self, shape: int) -> bool:
        """Whether a round of this shape has been timed."""
        return shape in self._timed_shapes

    def _terms(self, shape: int, rows: np.ndarray | float) -> np.ndarray:
        """What each part of the estimate is multiplied by, along a new last axis."""
        x = np.log(self._fixed_rows + np.asarray(rows))[..., None]
        ones = np.ones_like(x)
        is_shape = np.arange(self._shapes) == shape
        line = x - self._pivot
        bumps = np.exp(-0.5 * ((x - self._bumps) / _BUMP_WIDTH) ** 2)
        return np.concatenate([ones, ones * is_shape, line * is_shape, line, bumps], axis=-1)

    def record(self, shape: int, rows: int, seconds: float) -> None:
        if not self._timed_shapes:
            self._pivot = math.log(self._fixed_rows + rows)
        self._timed_shapes.add(shape)
        if (shape, rows) not in self._terms_by_size:
            self._terms_by_size[shape, rows] = self._terms(shape, rows)
        terms = self._terms_by_size[shape, rows]

        self._covariance += self._drift
        direction = self._covariance @ terms
        variance = float(terms @ direction) + _NOISE**2
        error = math.log(max(seconds, 1e-9) / (self._fixed_rows + rows)) - terms @ self._estimate
        if error > 0:
            variance = max(variance, (error / _USUAL_ERROR) ** 2)
        gain = direction / variance
        self._estimate += gain * error
        self._covariance -= gain[:, None] * direction

    def seconds(self, shape: int, rows: np.ndarray | float) -> np.ndarray:
        """A round's predicted duration."""
        return (self._fixed_rows + rows) * np.exp(self._terms(shape, rows) @ self._estimate)

    def hopeful_seconds(self, shape: int, rows: np.ndarray) -> np.ndarray:
        """As `seconds` for rising `rows`, but a step that is in doubt looks cheap, and is tried."""
        terms = self._terms(shape, rows)
        steps = terms - terms[0]
        doubt = np.sqrt(np.abs((steps @ self._covariance * steps).sum(axis=-1)))
        hopeful = (self._fixed_rows + rows) * np.exp(terms @ self._estimate - 0.5 * doubt)
        return np.maximum.accumulate(hopeful)
