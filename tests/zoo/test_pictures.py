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
