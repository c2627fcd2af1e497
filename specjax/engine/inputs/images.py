"""Reads a user's image as a person sees it, and holds it until its prompt is prefilled."""

import hashlib
import logging
import os
import warnings
import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from specjax.models.target import Vision
from specjax.utils.errors import OptionError, PromptError, show, summary

logger = logging.getLogger("specjax")

MAX_PIXELS = 100_000_000
_PHOTOMETRIC = 262  # the tag of a TIFF that says whether 0 is white
# Pillow would hand some others, such as EPS, to an outside program.
_FORMATS = "PNG", "JPEG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF"


@dataclass(frozen=True)
class ImageInput:
    """Resized, and compressed, since a call may have thousands waiting."""

    digest: bytes
    rows: int  # that it takes in its prompt
    bucket: int
    shape: tuple[int, ...]
    packed: bytes = field(repr=False)

    def pixels(self) -> np.ndarray:
        return np.frombuffer(zlib.decompress(self.packed), np.uint8).reshape(self.shape)


def check_images(name: str, value: Any) -> tuple[Any, ...]:
    images = tuple(value) if isinstance(value, list | tuple) else (value,)
    for image in images:
        if not isinstance(image, str | os.PathLike | Image.Image):
            raise OptionError(f"Each of {name} is a path or a Pillow image, but got {show(image)}.")
    return images


def read_image(source: Any, vision: Vision) -> ImageInput:
    given = isinstance(source, Image.Image)
    title = "The image" if given else f"The image {show(os.fspath(source))}"
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            if given:
                image = _as_seen(source)
            else:
                with Image.open(os.path.expanduser(source), formats=_known_formats()) as opened:
                    image = _as_seen(opened)
                    if getattr(opened, "is_animated", False) and opened.format != "MPO":
                        logger.warning("%s has several pages. Only the first is read.", title)
    except Image.DecompressionBombError as error:
        raise PromptError(f"{title} has more than {MAX_PIXELS:,} pixels. Shrink it.") from error
    except Exception as error:  # each of Pillow's decoders has its own
        reason = (
            "its format is unknown" if type(error) is UnidentifiedImageError else summary(error)
        )
        raise PromptError(
            f"{title} cannot be read ({reason}). Give a file on this machine, such as a "
            "PNG or a JPEG; the pages of a PDF must be rendered first."
        ) from error
    image = image.resize(vision.fit(*image.size), Image.Resampling.BILINEAR)
    data, shape = image.tobytes(), (image.height, image.width, 3)
    digest = hashlib.sha256(repr(shape).encode() + data).digest()
    return ImageInput(digest, *vision.measure(*image.size), shape, zlib.compress(data, 1))


def _known_formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _as_seen(image: Image.Image) -> Image.Image:
    """Upright, in 8-bit colour, and on white paper."""
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if not image.width * image.height:
        raise ValueError("it has no pixels")
    _load(image)
    inverted = image.format == "TIFF" and image.getexif().get(_PHOTOMETRIC) == 0
    image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF":  # which Pillow would clip, and not scale
        image = ImageOps.invert(_in_8_bits(image)) if inverted else _in_8_bits(image)
    if image.mode == "La":  # which Pillow converts to nothing else
        image = image.convert("LA")
    if not image.has_transparency_data:
        return image.convert("RGB")
    paper = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(paper, image.convert("RGBA")).convert("RGB")


def _load(image: Any) -> None:
    """Pillow maps a file whose name it knows, and then scrambles a TIFF that lies on its side."""
    if not getattr(image, "tile", None):
        return
    if image.fp is None:
        raise ValueError("it was closed before its pixels were read")
    name, image.filename = image.filename, ""
    try:
        image.load()
    finally:
        image.filename = name


def _in_8_bits(image: Image.Image) -> Image.Image:
    values = np.nan_to_num(np.asarray(image, np.float32))
    scales = (65535,) if "16" in image.mode else (1, 255, 65535)[image.mode == "I" :]
    white = next((scale for scale in scales if values.max() <= scale), values.max())
    grey = np.rint(np.clip(values * (255 / white), 0, 255)).astype(np.uint8)
    grey[values == image.info.get("transparency")] = 255
    return Image.fromarray(grey)
