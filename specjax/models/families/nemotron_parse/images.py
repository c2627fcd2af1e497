"""How Nemotron Parse cuts a page into patches, and where it takes each one's position from."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int, UInt8

from specjax.checkpoints.hf_config import HFConfig
from specjax.utils.errors import is_integer

MERGED = 4  # neighbours in a line that become one row of the prompt
_LONGEST_SIDE = 8192


class Patches(NamedTuple):
    patches: UInt8[Any, "bucket 3 pixels"]
    count: Int[Any, "1"]
    places: Int[Any, "bucket 2"]  # each patch's line and column
    down: Float[Any, "lines field"]  # how each line mixes those of the position field
    across: Float[Any, "columns field"]


@dataclass(frozen=True)
class PageFormat:
    height: int  # at most
    width: int
    patch: int
    field: int

    @classmethod
    def read(cls, hf_config: HFConfig, field: int) -> "PageFormat":
        expected = f"a height and a width of at most {_LONGEST_SIDE}"
        size = hf_config.listed(
            "image_size", expected, lambda n: is_integer(n) and 0 < n <= _LONGEST_SIDE
        )
        if len(size) != 2:
            hf_config.refuse("image_size", f"a list of {expected}")
        return cls(
            size[0], size[1], hf_config.section("encoder").integer("patch_size", 16, 2, 256), field
        )

    @property
    def buckets(self) -> tuple[int, ...]:
        """In patches. Attention costs their square, so the larger ones lie closer together."""
        groups = int(np.prod(self.grid(self.width, self.height))) // MERGED
        return tuple(sorted({MERGED * -(-groups * share // 16) for share in (1, 4, 8, 12, 16)}))

    def fit(self, width: int, height: int) -> tuple[int, int]:
        """It is never enlarged."""
        aspect = width / height
        if height > self.height:
            width, height = int(self.height * aspect), self.height
        if width > self.width:
            width, height = self.width, int(self.width / aspect)
        return max(width, 1), max(height, 1)

    def grid(self, width: int, height: int) -> tuple[int, int]:
        """The lines and columns of patches."""
        return -(-height // self.patch), MERGED * -(-width // (MERGED * self.patch))

    def arrange(self, pixels: np.ndarray, bucket: int) -> Patches:
        (height, width), patch = pixels.shape[:2], self.patch
        lines, columns = self.grid(width, height)
        margins = (0, lines * patch - height), (0, columns * patch - width), (0, 0)
        white = np.pad(pixels, margins, constant_values=255).reshape(
            lines, patch, columns, patch, 3
        )
        patches, count = np.zeros((bucket, 3, patch**2), np.uint8), lines * columns
        patches[:count] = white.transpose(0, 2, 4, 1, 3).reshape(count, 3, -1)
        places = np.stack(np.divmod(np.arange(bucket, dtype=np.int32) % count, columns), axis=1)

        pooled, most = min(height, width) <= patch, self.grid(self.width, self.height)
        down, across = self._mixing(height, most[0], pooled), self._mixing(width, most[1], pooled)
        return Patches(patches, np.array([count], np.int32), places, down, across)

    def _mixing(self, length: int, patches: int, pooled: bool) -> np.ndarray:
        """The field is resized to the content, and then sampled at the middle of each patch."""
        size, starts = -(-length // self.patch), self.patch * np.arange(patches)
        middles = np.minimum(starts + np.clip(length - starts, 0, self.patch) / 2, length)
        sampled = _tent(np.clip(middles * size / length - 0.5, 0, size - 1), size, 1)
        cells, step = np.arange(size)[:, None], self.field / size
        resized = _tent((cells[:, 0] + 0.5) * step - 0.5, self.field, max(step, 1))
        if pooled:
            own = np.arange(self.field)
            resized = 1.0 * (
                (own >= cells * self.field // size) & (own * size < (cells + 1) * self.field)
            )
        return (sampled @ (resized / resized.sum(axis=1, keepdims=True))).astype(np.float32)


def _tent(centres: np.ndarray, size: int, radius: float) -> np.ndarray:
    """Bilinear weights. A radius above 1 smooths what is shrunk."""
    return np.maximum(1 - np.abs(np.arange(size) - centres[:, None]) / radius, 0)
