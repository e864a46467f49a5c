"""Image folders, judged by Pillow."""

import numpy as np
import pytest
from PIL import Image
from support import make_model, save


def picture(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def prepare(path, resize, crop, mode="RGB"):
    """What torchvision's Resize and CenterCrop do."""
    with Image.open(path) as image:
        width, height = (side * resize // min(image.size) for side in image.size)
        # Left to itself, Pillow 13 takes a tall image's vertical pass first, which rounds differently.
        narrowed = image.convert(mode).resize((width, image.height), Image.Resampling.BILINEAR)
        pixels = np.asarray(narrowed.resize((width, height), Image.Resampling.BILINEAR))
    top, left = round((height - crop) / 2), round((width - crop) / 2)
    return pixels[top : top + crop, left : left + crop]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "images").mkdir()
    return tmp_path / "images"


@pytest.fixture
def load(cli, tmp_path, folder):
    """What a model with this input gets from the folder, or the error."""

    def call(dtype, shape, *options, status=0):
        model = save(make_model([], {"x": (dtype, shape)}, {"x": (dtype, shape)}), tmp_path / "model.onnx")
        done = cli("run", *options, model, "--input", folder, "-o", tmp_path / "out.npz", status=status)
        return done.stderr if status else np.load(tmp_path / "out.npz")["x"]

    return call


@pytest.mark.parametrize("size", [(200, 131), (37, 90), (9, 14), (32, 32), (1, 3)])
def test_resizing_gives_pillows_bytes(load, folder, size):
    picture(*size).save(folder / "a.png")
    pixels = load(np.uint8, [1, 27, 27, 3], "--resize", 32)
    np.testing.assert_array_equal(pixels[0], prepare(folder / "a.png", 32, 27))


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        *[("a.png", mode, {}) for mode in ("1", "L", "LA", "P", "RGBA")],
        ("a.PNG", "P", {"transparency": 3}),
        ("a.JPG", "RGB", {}),
        ("a.jpeg", "RGB", {"progressive": True}),
        ("a.jpg", "L", {}),
        ("a.jpg", "CMYK", {}),
        ("really-png.jpg", "RGB", {"format": "PNG"}),
    ],
)
def test_images_as_people_save_them(load, folder, name, mode, options):
    image = picture(24, 24).convert(mode)
    if mode in ("CMYK", "RGBA"):
        image = Image.merge(mode, [*image.split()[:3], picture(24, 24, seed=1).convert("L")])
    image.save(folder / name, **options)
    np.testing.assert_array_equal(load(np.uint8, [1, 24, 24, 3])[0], prepare(folder / name, 24, 24))


@pytest.mark.parametrize(("mode", "key"), [("L", 7), ("RGB", (7, 7, 7)), ("P", bytes(range(200)))])
def test_transparent_colours_keep_their_values(load, folder, mode, key):
    image = picture(24, 24).convert("L").convert(mode)
    image.save(folder / "a.png", transparency=key)
    np.testing.assert_array_equal(load(np.uint8, [1, 24, 24, 3])[0], image.convert("RGB"))


def test_inks_stored_as_ycck(load, folder):
    picture(24, 24).convert("CMYK").save(folder / "a.jpg")
    as_cmyk = prepare(folder / "a.jpg", 24, 24)
    contents = bytearray((folder / "a.jpg").read_bytes())
    contents[contents.index(b"Adobe") + 11] = 2  # the colour transform
    (folder / "a.jpg").write_bytes(contents)
    expected = prepare(folder / "a.jpg", 24, 24)
    assert not np.array_equal(expected, as_cmyk)
    np.testing.assert_array_equal(load(np.uint8, [1, 24, 24, 3])[0], expected)


def test_exif_rotation_is_ignored_as_pillow_ignores_it(load, folder):
    exif = Image.Exif()
    exif[0x0112] = 6  # a quarter turn
    picture(24, 24).save(folder / "a.jpg", exif=exif)
    np.testing.assert_array_equal(load(np.uint8, [1, 24, 24, 3])[0], prepare(folder / "a.jpg", 24, 24))


def test_sixteen_bits(load, folder):
    grey = np.asarray(picture(8, 8).convert("L"))
    Image.fromarray(grey.astype(np.uint16) * 257).save(folder / "a.png")
    np.testing.assert_array_equal(load(np.uint8, [1, 1, 8, 8])[0, 0], grey)


def test_one_channel(load, folder):
    picture(40, 30).save(folder / "a.png")
    expected = prepare(folder / "a.png", 8, 8, "L") / 255 - 0.5
    np.testing.assert_allclose(load(np.float32, ["n", 1, 8, 8], "--mean", 0.5)[0, 0], expected, atol=1e-7)


@pytest.mark.parametrize("shape", [["n", "c", "h", "w"], [2, 3, 16, 16]])
def test_class_subfolders_mean_and_deviation(load, folder, shape):
    names = ["cat/1.jpg", "cat/2.png", "été/1.jpg", "été/2.jpg"]
    for seed, name in enumerate(names):
        (folder / name).parent.mkdir(exist_ok=True)
        picture(30 + seed, 50 - seed, seed).save(folder / name)
    for stray in ("labels.npy", "cat/._1.jpg", "cat/Thumbs.db"):
        (folder / stray).write_text("stray")
    values = load(
        np.float32, shape, "--resize", 20, "--crop", 16, "--mean", "0.4,0.5,0.6", "--deviation", 0.25
    )
    expected = (np.stack([prepare(folder / name, 20, 16) for name in names]) / 255 - [0.4, 0.5, 0.6]) / 0.25
    np.testing.assert_allclose(values, expected.transpose(0, 3, 1, 2), atol=1e-6)


@pytest.mark.parametrize("name", ["cut.jpg", "cut.png"])
def test_a_truncated_image_is_named(load, folder, name):
    picture(64, 64).save(folder / name)
    (folder / name).write_bytes((folder / name).read_bytes()[:1500])
    assert f"{name}: cannot decode" in load(np.float32, [1, 3, 8, 8], status=1)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ([1, 3, 8, 8], ["--resize", 4], "smaller than the crop"),
        ([1, 3, 8, 8], ["--crop", 6], "must be float32[1, 3, 8, 8], found float32[1, 3, 6, 6]"),
        ([1, 3, 8, 8], ["--mean", "1,2"], "one for each of 3 channels; found 2"),
        ([1, 3, 8, 8], ["--deviation", 0], "must not be 0"),
        ([2, 3, 8, 8], [], "2 images at a time"),
        ([1, 64], [], "these are images"),
    ],
)
def test_options_that_do_not_fit(load, folder, shape, options, message):
    picture(8, 8).save(folder / "a.png")
    assert message in load(np.float32, shape, *options, status=1)
