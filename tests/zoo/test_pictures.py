import io
import struct

import numpy as np
import pytest
import torch
from PIL import Image

from inductor_detops.zoo.pictures import PictureError, drawn_picture, load_picture


def _saved(tmp_path, picture, name="picture.png", **options):
    picture.save(tmp_path / name, **options)
    return load_picture(tmp_path / name)


def _palette():
    picture = Image.new("P", (4, 2), 1)
    picture.putpalette([0, 0, 0, 255, 51, 0])
    return picture


@pytest.mark.parametrize(
    ("picture", "name", "options", "colour"),
    [
        (Image.new("RGB", (4, 2), (255, 51, 0)), "a.png", {}, (1, 0.2, 0)),
        (Image.new("L", (4, 2), 51), "a.png", {}, (0.2, 0.2, 0.2)),
        (Image.new("1", (4, 2), 1), "a.png", {}, (1, 1, 1)),
        (Image.fromarray(np.full((2, 4), 13107, np.uint16)), "a.png", {}, (0.2, 0.2, 0.2)),
        (Image.fromarray(np.full((2, 4), 13107, ">u2")), "a.tif", {}, (0.2, 0.2, 0.2)),
        (Image.new("F", (4, 2), 0.2), "a.tif", {}, (0.2, 0.2, 0.2)),
        (Image.new("RGBA", (4, 2), (255, 51, 0, 255)), "a.png", {}, (1, 0.2, 0)),
        (Image.new("RGBA", (4, 2), (0, 0, 0, 0)), "a.png", {}, (1, 1, 1)),
        (Image.new("LA", (4, 2), (0, 204)), "a.png", {}, (0.2, 0.2, 0.2)),
        (_palette(), "a.gif", {}, (1, 0.2, 0)),
        (_palette(), "a.png", {"transparency": 1}, (1, 1, 1)),
        (Image.new("CMYK", (4, 2), (0, 204, 255, 0)), "a.jpg", {"quality": 100}, (1, 0.2, 0)),
    ],
    ids=lambda value: getattr(value, "mode", ""),
)
def test_every_mode_gives_the_colour_that_a_viewer_shows(tmp_path, picture, name, options, colour):
    expected = torch.tensor(colour, dtype=torch.float32)[:, None, None].expand(3, 2, 4)
    torch.testing.assert_close(_saved(tmp_path, picture, name, **options), expected, atol=1 / 255, rtol=0)


def test_exif_rotation_is_applied(tmp_path):
    picture = Image.new("RGB", (4, 2))
    picture.putpixel((0, 0), (255, 0, 0))
    exif = Image.Exif()
    exif[0x0112] = 6  # shown a quarter turn clockwise
    image = _saved(tmp_path, picture, exif=exif)
    assert image.shape == (3, 4, 2)
    assert image.nonzero().tolist() == [[0, 0, 1]]


def test_unreadable_files_are_named_with_their_cause(tmp_path):
    (tmp_path / "notes.png").write_text("not a picture")
    (tmp_path / "empty.jpg").touch()
    Image.effect_noise((64, 64), 50).save(tmp_path / "whole.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "whole.png").read_bytes()[:500])
    (tmp_path / "folder").mkdir()
    causes = {"notes.png": "not a picture", "empty.jpg": "not a picture", "cut.png": "truncated"}
    for name, cause in {**causes, "folder": "directory", "gone.png": "No such file"}.items():
        with pytest.raises(PictureError, match=f"cannot read .*{name}: .*{cause}"):
            load_picture(tmp_path / name)


def test_a_drawn_picture_depends_on_its_seed_alone_and_is_nowhere_flat():
    state, picture = torch.get_rng_state(), drawn_picture(50, 70, seed=1)
    assert torch.equal(picture, drawn_picture(50, 70, seed=1)) and not torch.equal(picture, drawn_picture(50, 70))
    assert torch.equal(state, torch.get_rng_state())
    assert picture.shape == (3, 50, 70) and 0 <= picture.min() < picture.max() <= 1 and picture.diff().ne(0).all()


def test_a_mistyped_exif_tag_does_not_stop_the_rotation(tmp_path):
    # Orientation 6, and a resolution that is text and not a fraction.
    entries = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    picture = Image.new("L", (32, 16))
    picture.paste(255, (0, 0, 16, 16))
    image = _saved(tmp_path, picture, "a.jpg", exif=exif)
    assert image.shape == (3, 32, 16) and (image[:, :16] > 0.99).all() and (image[:, 16:] < 0.01).all()


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_tiff_in_which_zero_is_white(tmp_path, dtype):
    Image.fromarray(np.full((2, 4), np.iinfo(dtype).max // 5, dtype)).save(path := tmp_path / "a.tif")
    before, after = (struct.pack("<HHIH", 262, 3, 1, interpretation) for interpretation in (1, 0))
    assert path.read_bytes().count(before) == 1
    path.write_bytes(path.read_bytes().replace(before, after))
    torch.testing.assert_close(load_picture(path), torch.full((3, 2, 4), 0.8))


@pytest.mark.parametrize(
    ("samples", "cause"),
    [(np.int32([[0, 255]]), "32-bit integers"), (np.float32([[0, 255]]), "0 to 255"), (np.float32([[np.nan]]), "nan")],
)
def test_samples_with_no_known_white_are_refused(tmp_path, samples, cause):
    with pytest.raises(PictureError, match=f"cannot read .*a.tif: its samples .*{cause}"):
        _saved(tmp_path, Image.fromarray(samples), "a.tif")


@pytest.mark.parametrize("mode", ["L", "P", "I;16", "RGB", "RGBA", "CMYK"])
@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_a_turned_tiff(tmp_path, mode, compression):
    grey, exif = np.arange(24, dtype=np.uint8).reshape(4, 6) * 10, Image.Exif()
    picture = Image.fromarray(grey.astype(np.uint16) * 257) if mode == "I;16" else Image.fromarray(grey).convert(mode)
    for orientation, turns in (6, -1), (3, 2), (8, 1):
        exif[0x0112] = orientation
        image = _saved(tmp_path, picture, "a.tif", exif=exif, compression=compression)
        torch.testing.assert_close(image, torch.from_numpy(grey).rot90(turns).expand(3, -1, -1) / 255)


def test_whatever_a_decoder_raises_is_one_line(tmp_path):
    with pytest.raises(PictureError, match=r"cannot read .*picture\.png: unpack requires"):
        _saved(tmp_path, Image.new("L", (4, 2)), exif=b"Exif\0\0II*\0")


def test_a_picture_in_memory_as_a_server_gets_it():
    Image.new("RGB", (4, 2), (255, 51, 0)).save(file := io.BytesIO(), "png")
    torch.testing.assert_close(load_picture(file), torch.tensor([1, 0.2, 0]).view(3, 1, 1).expand(3, 2, 4))
