"""A request's image, held until its prompt is prefilled. Pillow is imported with the first one."""

import hashlib
import os
import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from specjax.models.target import Vision
from specjax.utils.errors import OptionError, show


@dataclass(frozen=True)
class ImageInput:
    """A resized image. Its pixels are compressed, since a call may have thousands waiting."""

    digest: bytes  # identifies the image for prefix caching
    rows: int  # the number of placeholder tokens that it takes in its prompt
    bucket: int  # the compiled size of the vision encoder that it needs, in patches
    shape: tuple[int, ...]  # height, width, channels
    packed: bytes = field(repr=False)

    def pixels(self) -> np.ndarray:
        return np.frombuffer(zlib.decompress(self.packed), np.uint8).reshape(self.shape)


def check_images(name: str, value: Any) -> tuple[Any, ...]:
    """Checks the option `name`, which is one image or a list of them."""
    images = tuple(value) if isinstance(value, list | tuple) else (value,)
    for image in images:
        from specjax.engine.inputs.image_decoding import is_pillow_image

        if not isinstance(image, str | os.PathLike | bytes) and not is_pillow_image(image):
            raise OptionError(
                f"Each of {name} is a path, a file's bytes or a Pillow image, but got "
                f"{show(image)}."
            )
    return images


def read_image(source: Any, vision: Vision) -> ImageInput:
    """`source` is a path, a file's bytes or a Pillow image."""
    from specjax.engine.inputs.image_decoding import decode_image

    image = decode_image(source, vision)
    pixels = image.tobytes()
    shape = (image.height, image.width, 3)
    rows, bucket = vision.measure(image.width, image.height)
    return ImageInput(
        digest=hashlib.sha256(repr(shape).encode() + pixels).digest(),
        rows=rows,
        bucket=bucket,
        shape=shape,
        packed=zlib.compress(pixels, 1),
    )
