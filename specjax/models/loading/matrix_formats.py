"""Decides in which format each matrix is held: in floats, as it is stored, or quantised anew."""

import math
from collections.abc import Iterable

import numpy as np

from specjax.checkpoints.quantization.tensor import spec_of
from specjax.checkpoints.tensors import StoredTensor
from specjax.core.parallel.tensor_parallel import ShardIndex, TensorParallel
from specjax.core.quantized import INT8, QuantSpec
from specjax.core.weights import LATENT, STREAMS, Axes


def whole_format(
    parts: Iterable[StoredTensor], axes: Axes, asked: QuantSpec | None
) -> QuantSpec | None:
    """The format of the matrix that joins `parts`, or None for floats.

    `asked` is that of the option `quantize`. It never makes a quantised matrix larger.
    """
    if STREAMS in axes or LATENT in axes:
        return None
    specs = set(map(spec_of, parts))
    stored = specs.pop() if len(specs) == 1 else None
    if asked not in (None, INT8):
        # An error in a router or in the head changes a token directly.
        if axes[0] == "experts":
            return stored
        if axes[0] == "vocab":
            asked = INT8
    if asked and (stored is None or asked.bits < stored.bits):
        return asked
    return stored


def column_format(whole: QuantSpec, shards: ShardIndex) -> QuantSpec | None:
    """The format of shards of the inputs. A group that they cut becomes several equal ones."""
    places, owned = shards
    # A shard is runs of consecutive inputs. No group may straddle the start of a run, neither in
    # the whole matrix nor in the shard.
    is_start = np.ones(places.shape, bool)
    is_start[:, 1:] = (np.diff(places) != 1) | (owned[:, 1:] != owned[:, :-1])
    in_whole = places[is_start].tolist()
    in_shard = np.nonzero(is_start)[1].tolist()
    return whole.regrouped(math.gcd(places.shape[1], *in_whole, *in_shard))


def shard_format(
    parts: Iterable[StoredTensor], axes: Axes, asked: QuantSpec | None, tp: TensorParallel
) -> QuantSpec | None:
    """The format in which each device holds its share of the matrix."""
    parts = list(parts)
    whole = whole_format(parts, axes, asked)
    if whole and tp.cuts(axes[1]):
        return column_format(whole, tp.cut(parts[0].shape[1], axes[1]))
    return whole
