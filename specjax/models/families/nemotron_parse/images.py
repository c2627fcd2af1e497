"""Nemotron Parse's image preprocessing: patches, and how to interpolate their positions."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int, UInt8

from specjax.checkpoints.hf_config import HFConfig
from specjax.utils.errors import is_integer

MERGED = 4  # neighbouring patches of a line that become one embedding of the prompt
_LONGEST_SIDE = 8192


class Patches(NamedTuple):
    """The vision encoder's inputs for one image, padded to a bucket."""

    patches: UInt8[Any, "bucket 3 pixels"]
    count: Int[Any, "1"]  # of the patches that are not padding
    places: Int[Any, "bucket 2"]  # each patch's line and column
    down: Float[Any, "lines field"]  # interpolates the position embedding to each line
    across: Float[Any, "columns field"]  # and to each column


@dataclass(frozen=True)
class PageFormat:
    """The geometry of a model's images."""

    height: int  # the largest, in pixels
    width: int
    patch: int  # the side of a patch, in pixels
    field: int  # the side of the square grid of position embeddings

    @classmethod
    def read(cls, hf_config: HFConfig, field: int) -> "PageFormat":
        expected = f"a height and a width of at most {_LONGEST_SIDE}"
        size = hf_config.listed(
            "image_size", expected, lambda n: is_integer(n) and 0 < n <= _LONGEST_SIDE
        )
        if len(size) != 2:
            hf_config.refuse("image_size", f"a list of {expected}")
        height, width = size
        patch = hf_config.section("encoder").integer("patch_size", 16, 2, 256)
        return cls(height, width, patch, field)

    @property
    def buckets(self) -> tuple[int, ...]:
        """Numbers of patches. Attention is quadratic, so larger buckets are in closer ratios."""
        groups = int(np.prod(self.grid(self.width, self.height))) // MERGED
        return tuple(sorted({MERGED * -(-groups * share // 16) for share in (1, 4, 8, 12, 16)}))

    def fit(self, width: int, height: int) -> tuple[int, int]:
        """The size to which an image is shrunk, keeping its aspect. It is never enlarged."""
        aspect = width / height
        if height > self.height:
            width = int(self.height * aspect)
            height = self.height
        if width > self.width:
            width = self.width
            height = int(self.width / aspect)
        return max(width, 1), max(height, 1)

    def grid(self, width: int, height: int) -> tuple[int, int]:
        """The numbers of lines and columns of patches."""
        return -(-height // self.patch), MERGED * -(-width // (MERGED * self.patch))

    def arrange(self, pixels: np.ndarray, bucket: int) -> Patches:
        height, width = pixels.shape[:2]
        patch = self.patch
        lines, columns = self.grid(width, height)
        margins = (0, lines * patch - height), (0, columns * patch - width), (0, 0)
        padded = np.pad(pixels, margins, constant_values=255)  # with white
        tiles = padded.reshape(lines, patch, columns, patch, 3)
        patches = np.zeros((bucket, 3, patch**2), np.uint8)
        count = lines * columns
        patches[:count] = tiles.transpose(0, 2, 4, 1, 3).reshape(count, 3, -1)
        places = np.stack(np.divmod(np.arange(bucket, dtype=np.int32) % count, columns), axis=1)

        pooled = min(height, width) <= patch
        most = self.grid(self.width, self.height)
        down = self._interpolation(height, most[0], pooled)
        across = self._interpolation(width, most[1], pooled)
        return Patches(patches, np.array([count], np.int32), places, down, across)

    def _interpolation(self, length: int, patches: int, pooled: bool) -> np.ndarray:
        """Each patch's weights over one axis of the position embedding, for `length` pixels.

        The embedding is resized to the image, bilinearly or if `pooled` by average pooling, and is
        then sampled at the middle of each patch.
        """
        size = -(-length // self.patch)
        starts = self.patch * np.arange(patches)
        middles = np.minimum(starts + np.clip(length - starts, 0, self.patch) / 2, length)
        sampled = _tent(np.clip(middles * size / length - 0.5, 0, size - 1), size, 1)
        cells = np.arange(size)[:, None]
        step = self.field / size
        if pooled:
            source = np.arange(self.field)
            from_first = source >= cells * self.field // size
            until_last = source * size < (cells + 1) * self.field
            resized = (from_first & until_last).astype(float)
        else:
            resized = _tent((cells[:, 0] + 0.5) * step - 0.5, self.field, max(step, 1))
        return (sampled @ (resized / resized.sum(axis=1, keepdims=True))).astype(np.float32)


def _tent(centres: np.ndarray, size: int, radius: float) -> np.ndarray:
    """Bilinear weights. A radius above 1 smooths what is shrunk."""
    return np.maximum(1 - np.abs(np.arange(size) - centres[:, None]) / radius, 0)
