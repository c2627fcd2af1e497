"""Images as people save them."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from specjax import SpecjaxError
from specjax.engine.inputs.images import read_image

GREYS = np.array([[0, 51, 102], [153, 204, 255]], np.uint8)


class Unchanged:
    def fit(self, width, height):
        return width, height

    def measure(self, width, height):
        return 1, 1


def seen(source):
    return read_image(source, Unchanged()).pixels()


def with_alpha(mode):
    black = np.zeros((*GREYS.shape, len(mode) - 1), np.uint8)
    return Image.fromarray(np.dstack([black, 255 - GREYS]))


def palette():
    image = Image.fromarray(np.arange(6, dtype=np.uint8).reshape(2, 3))
    image.putpalette([*GREYS.ravel()[:5].repeat(3), 9, 9, 9])
    image.info["transparency"] = 5
    return image


def on_its_side():
    image = Image.fromarray(np.rot90(GREYS))
    image.getexif()[0x0112] = 6
    return image


FORMS = {
    "grey.png": lambda: Image.fromarray(GREYS),
    "deep.png": lambda: Image.fromarray(GREYS.astype(np.uint16) * 257),
    "deep.pgm": lambda: Image.fromarray(GREYS.astype(np.int32) * 257),
    "float.tiff": lambda: Image.fromarray(GREYS.astype(np.float32) / 255),
    "print.tiff": lambda: Image.fromarray(GREYS).convert("CMYK"),
    "clear.png": lambda: with_alpha("RGBA"),
    "clear grey.png": lambda: with_alpha("LA"),
    "palette.png": palette,
    "palette.gif": palette,
    "turned.png": on_its_side,
    "turned.tiff": on_its_side,
}


@pytest.mark.parametrize("name", FORMS)
def test_it_is_read_as_a_person_sees_it(name, tmp_path):
    image = FORMS[name]()
    image.save(tmp_path / name, exif=image.getexif())
    with Image.open(tmp_path / name) as opened:
        for source in (tmp_path / name, opened):
            np.testing.assert_array_equal(seen(source), np.dstack([GREYS] * 3))


def test_further_pages_are_not_dropped_in_silence(tmp_path, caplog):
    Image.fromarray(GREYS).save(
        path := tmp_path / "scan.tiff", append_images=[on_its_side()], save_all=True
    )
    np.testing.assert_array_equal(seen(path)[..., 0], GREYS)
    assert "Only the first" in caplog.text


@pytest.mark.parametrize("side", [11_000, 100_000])
def test_an_absurd_size_is_refused_from_the_header(side, tmp_path):
    Image.new("1", (1, 1)).save(path := tmp_path / "huge.png")
    data = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    path.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    with pytest.raises(SpecjaxError, match="more than 100,000,000 pixels"):
        seen(path)


def test_what_cannot_be_read_is_named(tmp_path):
    Image.effect_noise((64, 64), 50).save(cut := tmp_path / "cut.png")
    cut.write_bytes(cut.read_bytes()[:500])
    (tmp_path / "paper.pdf").write_text("%PDF-1.7")
    for path in (cut, tmp_path / "paper.pdf", tmp_path / "absent.png", tmp_path):
        with pytest.raises(SpecjaxError, match="cannot be read"):
            seen(path)


@pytest.mark.parametrize("mode", ["LA", "RGBA"])
def test_premultiplied_colours(mode):
    assert (seen(with_alpha(mode).convert(f"{mode[:-1]}a")) == GREYS[..., None]).all()
