"""Decodes an image to the RGB pixels that a viewer would show. Only this module imports Pillow."""

import io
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


def decode_image(
    source: str | os.PathLike[str] | bytes | Image.Image, vision: Vision
) -> Image.Image:
    """Returns the image in RGB, resized for the model's vision encoder."""
    title = "The image"
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            if isinstance(source, Image.Image):
                image = _as_seen(source)
            elif isinstance(source, bytes):
                image = _read_file(io.BytesIO(source), title)
            else:
                title = f"The image {show(os.fspath(source))}"
                image = _read_file(os.path.expanduser(source), title)
    except Image.DecompressionBombError as error:
        raise PromptError(f"{title} has more than {MAX_PIXELS:,} pixels. Shrink it.") from error
    except Exception as error:  # each of Pillow's decoders has errors of its own
        is_unknown = type(error) is UnidentifiedImageError
        reason = "its format is unknown" if is_unknown else summary(error)
        raise PromptError(
            f"{title} cannot be read ({reason}). Give a file such as a PNG or a JPEG, and not its "
            "URL; the pages of a PDF must be rendered first."
        ) from error
    return image.resize(vision.fit(image.width, image.height), Image.Resampling.BILINEAR)


def _read_file(file: str | io.BytesIO, title: str) -> Image.Image:
    with Image.open(file, formats=_known_formats()) as opened:
        image = _as_seen(opened)
        # An MPO file is a camera's JPEG, whose further frames are only previews.
        if getattr(opened, "is_animated", False) and opened.format != "MPO":
            logger.warning("%s has several pages. Only the first is read.", title)
        return image


def _known_formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _as_seen(image: Image.Image) -> Image.Image:
    """Rotates the image as its EXIF data says, converts it to RGB, and makes transparency white."""
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if not image.width * image.height:
        raise ValueError("it has no pixels")
    _load(image)
    inverted = image.format == "TIFF" and image.getexif().get(_PHOTOMETRIC) == 0
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # Pillow would clip 16- and 32-bit values, not scale them
        image = _in_8_bits(image)
        if inverted:
            image = ImageOps.invert(image)
    if image.mode == "La":  # Pillow can convert this mode only to "LA"
        image = image.convert("LA")
    if not image.has_transparency_data:
        return image.convert("RGB")
    background = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(background, image.convert("RGBA")).convert("RGB")


def _load(image: Any) -> None:
    """Reads the pixels, with the file's name hidden from Pillow.

    Pillow memory-maps a file whose name it knows, and then scrambles a TIFF that is to be rotated.
    """
    if not getattr(image, "tile", None):
        return
    if image.fp is None:
        raise ValueError("it was closed before its pixels were read")
    name = image.filename
    image.filename = ""
    try:
        image.load()
    finally:
        image.filename = name


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Scales a 16- or 32-bit grey image. White is the least usual maximum that its values fit."""
    values = np.nan_to_num(np.asarray(image, np.float32))
    if "16" in image.mode:
        scales = [65535]
    elif image.mode == "I":
        scales = [255, 65535]
    else:
        scales = [1, 255, 65535]
    white = next((scale for scale in scales if values.max() <= scale), values.max())
    grey = np.rint(np.clip(values * (255 / white), 0, 255)).astype(np.uint8)
    grey[values == image.info.get("transparency")] = 255
    return Image.fromarray(grey)
