"""Pictures of every kind become maps, and anything else one clear line."""

import numpy as np
import pytest
from PIL import Image

from undertow.demo.maps import PictureError, from_picture, whirlpool

LEFT_DARK = np.repeat([[0, 0, 1, 1]], 4, axis=0).repeat(8, axis=0).repeat(8, axis=1)


def read(path, image, **options):
    image.save(path, **options)
    values = from_picture(path, 8)
    assert values.shape == (8, 8) and values.min() >= 0 and values.max() <= 1
    return values


def assert_left_dark(values):
    assert values[:, :3].max() < 0.1 and values[:, 5:].min() > 0.9


def grey(values=LEFT_DARK):
    return Image.fromarray((255 * values).astype(np.uint8))


def test_the_built_in_map_spans_the_range():
    values = whirlpool(40)
    assert 0 <= values.min() < 0.01 and 0.99 < values.max() <= 1


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        *((mode, "png") for mode in ("1", "L", "LA", "P", "RGB", "RGBA")),
        *[("CMYK", "jpg"), ("YCbCr", "jpg"), ("P", "gif"), ("PA", "tif"), ("RGB", "bmp")],
    ],
)
def test_every_mode(tmp_path, mode, suffix):
    assert_left_dark(read(tmp_path / f"a.{suffix}", grey().convert(mode)))


def test_lab_colours(tmp_path):
    assert_left_dark(read(tmp_path / "a.tif", Image.merge("LAB", [grey()] * 3)))


@pytest.mark.parametrize(
    ("dtype", "low", "high", "suffix"),
    [
        ("u2", 1000, 60000, "png"),
        (">u2", 300, 400, "tif"),
        ("i4", -9, -7, "tif"),
        ("f4", 0.01, 0.02, "tif"),
        ("f4", -3e38, 3e38, "tif"),
    ],
)
def test_deep_pictures_are_not_clipped(tmp_path, dtype, low, high, suffix):
    values = np.where(LEFT_DARK, high, low).astype(dtype)
    assert_left_dark(read(tmp_path / f"a.{suffix}", Image.fromarray(values)))


@pytest.mark.parametrize("hole", [np.nan, np.inf])
def test_holes_in_a_float_picture(tmp_path, hole):
    values = LEFT_DARK.astype(np.float32)
    values[16, 16] = hole
    assert_left_dark(read(tmp_path / "a.tif", Image.fromarray(values)))
    assert not read(tmp_path / "b.tif", Image.new("F", (5, 5), hole)).any()


@pytest.mark.parametrize("ink", ["black", "white"])
def test_a_shape_drawn_only_in_the_alpha_channel_shows(tmp_path, ink):
    image = Image.new("RGB", (32, 32), ink)
    image.putalpha(grey(LEFT_DARK if ink == "white" else 1 - LEFT_DARK))
    assert_left_dark(read(tmp_path / "a.png", image))


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown a quarter turn clockwise
    assert_left_dark(read(tmp_path / "a.jpg", grey(np.rot90(LEFT_DARK)), exif=exif))


@pytest.mark.parametrize("size", [(1, 1), (1, 3000), (3000, 1), (700, 500)])
def test_a_flat_picture_of_any_size_differs_from_the_first_guess(tmp_path, size):
    assert not read(tmp_path / "a.png", Image.new("L", size, 128)).any()


@pytest.mark.parametrize("kind", ["missing", "folder", "empty", "text", "truncated"])
def test_a_bad_file_gets_one_line(tmp_path, kind):
    path = tmp_path / "bad.png"
    if kind == "folder":
        path.mkdir()
    elif kind != "missing":
        grey(np.random.default_rng(0).random((64, 64))).save(path)
        path.write_bytes({"empty": b"", "text": b"words"}.get(kind, path.read_bytes()[:200]))
    with pytest.raises(PictureError, match=r"\ACannot read .*bad\.png: [^\n]+\Z"):
        from_picture(path, 8)
