"""The tile sizes that are worth trying for a product. All of them give the same bits."""

import itertools
import math
from typing import NamedTuple

from pallas_kernels.hopper.layouts import ROWS, SHARED_BYTES, STRIP
from pallas_kernels.hopper.linear import Tiles
from pallas_kernels.quantized import NIBBLE_BLOCK, Coding

_MULTIPROCESSORS = 132  # of an H100 SXM or an H200
_MOST_COLUMNS = 256  # of one `wgmma`
_MOST_STAGES = 6
_SPARE_BYTES = 4096  # for barriers, alignment and reductions


class Product(NamedTuple):
    rows: int
    inputs: int
    outputs: int  # after any gate
    halves: int  # 2 if it is gated
    coding: Coding | None
    result_bytes: int  # of one number
    tile_rows: int | None = None  # of grouped experts

    @property
    def weight_bits(self) -> int:
        return self.coding.bits if self.coding else 16


def candidates(product: Product) -> list[Tiles]:
    """Those that fit in shared memory, with the likeliest to be fastest first."""
    height = product.tile_rows or product.rows
    options = [1] if height <= ROWS else [2] if product.tile_rows else [1, 2]
    sizes = range(8, _MOST_COLUMNS // product.halves + 1, 8)
    found = [_fitted(product, *each) for each in itertools.product(sizes, options)]
    return sorted(filter(None, found), key=lambda tiles: _cost(product, tiles))


def _fitted(product: Product, outputs: int, warpgroups: int) -> Tiles | None:
    """The longest stages of which at least three fit."""
    columns = product.halves * outputs
    if outputs > product.outputs or outputs % math.gcd(product.outputs, 16):
        return None
    coding = product.coding
    if coding and columns % (ROWS * warpgroups):  # weights are widened in whole tiles
        return None
    if coding and coding.group_size and outputs % ROWS:  # whose scales lie side by side
        return None
    for strips in (4, 2, 1):
        inputs = strips * STRIP
        if coding and coding.bits == 4 and inputs % NIBBLE_BLOCK:
            continue
        weight_bytes = columns * inputs * product.weight_bits // 8
        stage_bytes = 2 * warpgroups * ROWS * inputs + weight_bytes + 4 * inputs
        fixed_bytes = warpgroups * ROWS * outputs * product.result_bytes + _SPARE_BYTES
        if coding:
            fixed_bytes += 4 * columns * inputs
        stages = (SHARED_BYTES - fixed_bytes) // stage_bytes
        if product.inputs % inputs == 0 and stages >= 3:
            return Tiles(outputs, strips, min(stages, _MOST_STAGES), warpgroups)
    return None


def _cost(product: Product, tiles: Tiles) -> float:
    """The waves of thread blocks, times what a block reads or multiplies for each input."""
    height = product.tile_rows or min(product.rows, ROWS) * tiles.warpgroups
    blocks = math.ceil(product.rows / height) * math.ceil(product.outputs / tiles.outputs)
    columns = product.halves * tiles.outputs
    # A multiprocessor multiplies 128 rows by a column in about the time that it fetches one.
    return math.ceil(blocks / _MULTIPROCESSORS) * (columns + max(height, 16) / 2)
