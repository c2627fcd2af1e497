"""Decodes an image to the RGB pixels that a viewer would show. Only this module imports Pillow."""

import logging
import os
import warnings
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from specjax.models.target import Vision
from specjax.utils.errors import PromptError, show, summary

logger = logging.getLogger("specjax")

MAX_PIXELS = 100_000_000
_PHOTOMETRIC = 262  # the TIFF tag that says whether 0 is white
# Only these formats are opened: Pillow would hand some others, such as EPS, to an outside program.
_FORMATS = "PNG", "JPEG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF"


def is_pillow_image(value: object) -> bool:
    return isinstance(value, Image.Image)


def decode_image(source: str | os.PathLike[str] | Image.Image, vision: Vision) -> Image.Image:
    """Returns the image in RGB, resized for the model's vision encoder."""
    title = "The image"
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            if isinstance(source, Image.Image):
                image = _as_seen(source)
            else:
                title = f"The image {show(os.fspath(source))}"
                image = _read_file(source, title)
    except Image.DecompressionBombError as error:
        raise PromptError(f"{title} has more than {MAX_PIXELS:,} pixels. Shrink it.") from error
    except Exception as error:  # each of Pillow's decoders has errors of its own
        is_unknown = type(error) is UnidentifiedImageError
        reason = "its format is unknown" if is_unknown else summary(error)
        raise PromptError(
            f"{title} cannot be read ({reason}). Give a file on this machine, such as a "
            "PNG or a JPEG; the pages of a PDF must be rendered first."
        ) from error
    return image.resize(vision.fit(image.width, image.height), Image.Resampling.BILINEAR)


def _read_file(path: str | os.PathLike[str], title: str) -> Image.Image:
    with Image.open(os.path.expanduser(path), formats=_known_formats()) as opened:
        image = _as_seen(opened)
        # An MPO file is a camera's JPEG, whose further frames are only previews.
        if getattr(opened, "is_animated", False) and opened.format != "MPO":
            logger.warning("%s has several pages. Only the first is read.", title)
        return image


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
