"""The `vision` recipe, and images as people save them."""

import json
import struct

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from moe_recipes.vision import images
from tests.recipes.runs import moe_train, refusal

SIZE = 8
PICTURE = np.full((SIZE, SIZE), 255, np.uint8)  # White, with a dark top left corner.
PICTURE[:4, :4] = 64


@pytest.mark.slow
def test_the_default_run_reaches_95_percent_on_held_out_digits(tmp_path):
    summary = moe_train(tmp_path, "recipe=vision")
    assert summary["world_size"] == 2
    assert summary["val_accuracy"] >= 0.95
    router = summary["config"]["router"]
    assert (router["cosine_dim"], router["seat_by"]) == (32, "score")
    record = json.loads((tmp_path / "record.json").read_text())
    assert any(window["drops"] for window in record["windows"])


@pytest.mark.slow
def test_mixed_precision_clips_and_follows_fp32(folder, tmp_path):
    """It is the default on a GPU."""
    options = ["recipe=vision", f"data.path='{folder}'", "data.batch_size=8", "data.size=8"]
    exact, mixed = (
        moe_train(tmp_path / kind, *options, "trainer.max_steps=2", f"accelerator.precision={kind}")
        for kind in ("32-true", "bf16-mixed")
    )
    assert exact["val_loss"] != mixed["val_loss"] == pytest.approx(exact["val_loss"], abs=0.02)


def test_every_fifth_image_of_a_class_is_held_out_and_never_trained_on():
    labels = torch.tensor([0, 1] * 6 + [2, 2])
    train, held_out = images.Images(torch.arange(14), labels, list("abc")).split()
    assert held_out.tensors[0].tolist() == [0, 1, 10, 11, 12]
    assert train.tensors[0].tolist() == [2, 3, 4, 5, 6, 7, 8, 9, 13]


def transparent():
    """Black where the picture is white, but not to be seen."""
    white = np.equal(PICTURE, 255)
    return Image.fromarray(np.dstack([PICTURE * ~white] * 3 + [np.uint8(255) * ~white]))


def on_its_side(path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(PICTURE)).save(path, exif=exif, quality=100)


SAVED = {
    "grey.PNG": Image.fromarray(PICTURE).save,
    "colour.bmp": Image.fromarray(PICTURE).convert("RGB").save,
    "palette.gif": Image.fromarray(PICTURE).convert("P").save,
    "cmyk.tiff": Image.fromarray(PICTURE).convert("CMYK").save,
    "16 bits.png": Image.fromarray(PICTURE.astype(np.uint16) * 257).save,
    "floats.tif": Image.fromarray(np.float32(PICTURE / 255)).save,
    "alpha.png": transparent().save,
    "wide.png": Image.fromarray(np.pad(PICTURE, ((0, 0), (5, 5)))).save,
    "turned.JPG": on_its_side,
}


@pytest.mark.parametrize("name", SAVED)
def test_an_image_reads_the_same_however_it_was_saved(name, tmp_path):
    SAVED[name](tmp_path / name)
    lossy = name.endswith("JPG")
    pixels = images.read_image(tmp_path / name, SIZE).astype(int)
    np.testing.assert_allclose(pixels, np.dstack([PICTURE] * 3), atol=2 * lossy)


@pytest.mark.parametrize(
    ("dtype", "white"), [("float32", 255), ("int32", 65535), ("uint32", 2**32 - 1)]
)
def test_an_image_whose_white_is_not_known_needs_it_given(dtype, white, tmp_path):
    values = (PICTURE * (white / 255)).astype(dtype)
    Image.fromarray(values).save(path := tmp_path / "a.tif")
    if dtype == "uint32":  # Pillow writes SampleFormat as signed.
        field = struct.pack("<HHI", ExifTags.Base.SampleFormat, 3, 1)
        path.write_bytes(path.read_bytes().replace(field + b"\2", field + b"\1"))
    with pytest.raises(ValueError, match=f"a.tif' has {dtype} pixels from .*data.white"):
        images.read_image(path, SIZE)
    np.testing.assert_equal(images.read_image(path, SIZE, white), np.dstack([PICTURE] * 3))


def test_a_bad_exif_field_is_named(tmp_path):
    turned = struct.pack("<HHII", ExifTags.Base.Orientation, 3, 1, 6)
    text_for_a_number = struct.pack("<HHI4s", ExifTags.Base.XResolution, 2, 4, b"abc")
    exif = b"Exif\0\0II*\0\x08\0\0\0\2\0" + turned + text_for_a_number + bytes(4)
    Image.fromarray(PICTURE).save(path := tmp_path / "a.jpg", exif=exif, dpi=(72, 72))
    with pytest.raises(ValueError, match="a.jpg' has a broken EXIF field"):
        images.read_image(path, SIZE)


@pytest.fixture
def folder(tmp_path):
    """Two classes of five images, in many sizes, among files that are no images."""
    folder = tmp_path / "my photos [2]"
    for name, colour in (("Äpfel", "red"), ("Birnen", "green"), (".thumbnails", "blue")):
        (folder / name).mkdir(parents=True)
        for index in range(5):
            Image.new("RGB", (9 + 40 * index, 50), colour).save(folder / name / f"{index}.JPEG")
    for stray in ("notes.txt", "Äpfel/Thumbs.db", "Äpfel/._0.JPEG"):
        (folder / stray).write_text("no image")
    return folder


def test_a_folder_trains_and_resumes_only_with_its_own_classes(folder, tmp_path):
    run = tmp_path / "run"
    options = ["recipe=vision", f"data.path='{folder}'", "data.batch_size=8", "data.size=8"]
    assert moe_train(run, *options, "trainer.max_steps=15")["val_accuracy"] == 1
    saved = torch.load(run / "checkpoints/last.ckpt")["moe_recipe"]
    assert saved["classes"] == ["Birnen", "Äpfel"]

    (folder / "Birnen").rename(folder / "Quitten")
    (folder / "Äpfel/Thumbs.db").unlink()
    with pytest.raises(AssertionError, match="moe-train: the data has classes .'Quitten'"):
        moe_train(run, *options, f"resume={run}")


def test_what_is_left_out_is_named(folder):
    Image.fromarray(PICTURE).save(folder / "unsorted.png")
    with pytest.warns(UserWarning, match="unsorted.png', 2 in all"):
        assert images.read_folder(folder, SIZE).pixels.shape == (10, 3, SIZE, SIZE)


@pytest.mark.parametrize("kept_bytes", [0, 650])
def test_a_broken_image_is_named(folder, tmp_path, kept_bytes):
    (folder / "Äpfel/Thumbs.db").unlink()
    broken = folder / "Birnen" / "4.JPEG"
    broken.write_bytes(broken.read_bytes()[:kept_bytes])
    message = refusal("recipe=vision", f"data.path='{folder}'", cwd=tmp_path)
    assert f"{str(broken)!r} is a broken image" in message


@pytest.mark.filterwarnings("ignore:Leaving out")
def test_a_folder_that_cannot_work_is_refused(folder):
    for path, size, message in (
        (folder / "none", SIZE, "no such folder"),
        (folder / "Birnen", SIZE, "at least two classes; it has 0"),
        (folder, 2**14, "the limit is"),
    ):
        with pytest.raises(ValueError, match=message):
            images.read_folder(path, size)
