"""Images and texts as people have them."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from imbtrain.data.content.choice import is_english
from imbtrain.data.content.images import read_pixels
from imbtrain.data.content.items import items_of, kind_of
from imbtrain.data.options import FileOptions
from imbtrain.data.reading.files import read_table
from tests.support import shared_file

RAMP = np.add.outer(np.arange(48), 4 * np.arange(48)).astype(np.uint8)
GREY = Image.fromarray(RAMP)
COLOURED = Image.fromarray(np.stack([RAMP, RAMP.T, 255 - RAMP], 2))


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    return COLOURED.rotate(90), {"exif": exif, "quality": 98}


@pytest.mark.parametrize(
    ("name", "image", "options", "clean"),
    [
        ("grey.PNG", GREY, {}, GREY),
        ("opaque.png", COLOURED.convert("RGBA"), {}, COLOURED),
        ("clear.png", Image.new("LA", (9, 7), (0, 0)), {}, Image.new("L", (9, 7), 255)),
        ("clear.gif", Image.new("P", (9, 7), 0), {"transparency": 0}, Image.new("L", (9, 7), 255)),
        ("print.jpeg", COLOURED.convert("CMYK"), {"quality": 98}, COLOURED),
        ("deep.png", Image.fromarray(RAMP.astype(np.uint16) * 257), {}, GREY),
        ("twelve.tif", Image.fromarray(RAMP.astype(np.uint16) * 16), {}, GREY),
        ("float.tiff", Image.fromarray(RAMP / np.float32(255)), {}, GREY),
        ("large.jpg", COLOURED.resize((1500, 900)), {"quality": 98}, COLOURED),
        ("turned.jpg", *turned(), COLOURED),
        ("really_png.jpg", COLOURED, {"format": "PNG"}, COLOURED),
    ],
)
def test_every_form_gives_the_clean_picture(name, image, options, clean, tmp_path):
    image.save(tmp_path / name, **options)
    expected = np.asarray(clean.convert("RGB").resize((16, 16), Image.BICUBIC), float)
    assert abs(read_pixels(str(tmp_path / name), 16) - expected).max() <= 4


def test_a_folder_is_read_in_order_and_without_its_strays(photos, tmp_path):
    photos(tmp_path / "a", (2, 1, 1))
    for stray in (".DS_Store", "rust/._000.png", "rust/Thumbs.db", ".cache/b.png", "rust/c.mov"):
        (tmp_path / "a" / stray).parent.mkdir(exist_ok=True)
        (tmp_path / "a" / stray).write_bytes(b"stray")
    GREY.save(tmp_path / "a/loose.png")
    with pytest.warns(UserWarning, match=r"not read as images: 1 \.mov\.$"):
        frame = read_table(tmp_path / "a", FileOptions(), []).frame
    files = ["crack/000.png", "loose.png", "rust/000.png", "sound/000.png", "sound/001.JPG"]
    assert frame.file.tolist() == files
    assert frame.target.tolist() == ["crack", None, "rust", "sound", "sound"]


def test_paths_start_at_the_table_and_then_at_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data/in").mkdir(parents=True)
    for file in ("data/in/a.png", "b.png", "data/c.png", "c.png"):
        GREY.save(file)
    (tmp_path / "data/t.csv").write_text("id,f\n1,in\\a.png\n2, b.png\n3,c.png\n4,\n")
    items = items_of(read_table("data/t.csv", FileOptions(), ["f"]), "f", "image")
    expected = [str(tmp_path / file) for file in ("data/in/a.png", "b.png", "data/c.png")]
    assert items.values == [*expected, ""]
    assert len(set(items.hashes[:3])) == 1
    assert (items.hashes[3], items.gaps) == (0, 1)


def test_broken_images_are_all_named(tmp_path):
    (tmp_path / "text.png").write_text("no image")
    Image.new("1", (10_000, 9000)).save(tmp_path / "huge.png")
    paths = [tmp_path / name for name in ("text.png", "huge.png", "gone.png")]
    table = read_table(pd.DataFrame({"f": paths}), FileOptions(), [])
    named = r"text.png \(it is none of.*huge.png \(it has over.*gone.png \(there is no.*skip_broken"
    with pytest.raises(ValueError, match=named):
        items_of(table, "f", "image")


def test_texts_that_differ_only_in_spelling_of_spaces_and_accents_are_one():
    cells = ["caf\u00e9 au lait", " cafe\u0301  au\nlait ", "NA", None, "  "]
    table = read_table(pd.DataFrame({"t": pd.Series(cells, dtype=object)}), FileOptions(), [])
    items = items_of(table, "t", "text")
    assert items.values == [cells[0], cells[0], "NA", "", ""]
    assert items.digests[0] == items.digests[1] != items.digests[2]


@pytest.mark.parametrize(
    ("pattern", "kind"),
    [
        ("the parcel {} never came", "text"),
        ("包裹一直没有送到{}", "text"),
        ("scans/{}.JPG", "image"),
        ("T-{}", None),
        ("Smith {}", None),
    ],
)
def test_the_kind_of_a_column(pattern, kind):
    frame = pd.DataFrame({"c": [pattern.format(number) for number in range(50)]})
    assert kind_of(read_table(frame, FileOptions(), []).column("c", "")) == kind


@pytest.mark.parametrize(
    "text",
    [
        "Mein Paket ist leider nie angekommen",
        "El paquete nunca llegó hasta mi casa",
        "荷物が届きません",
    ],
)
def test_other_languages_are_told_from_english(text):
    english = ["My parcel has not come yet"] * 30
    assert is_english(english)
    assert not is_english([text] * 30)
    assert not is_english(english + [text] * 15)


@pytest.mark.parametrize("name", ["sms_spam", "text/banking77", "text/goemotions", "text/ohsumed"])
def test_real_english_is_english(name):
    assert is_english(pd.read_parquet(shared_file(f"{name}.parquet")).text[::20].tolist())


def test_deep_pictures_that_are_nearly_equal_stay_so(tmp_path):
    for peak in (255, 4095):
        for own in (peak, peak + 1):
            Image.fromarray(np.linspace(0, own, 64).reshape(8, 8).astype(np.uint16)).save(
                tmp_path / f"{own}.png"
            )
        first, second = (read_pixels(str(tmp_path / f"{own}.png"), 8) for own in (peak, peak + 1))
        assert abs(first.astype(int) - second).max() <= 5
