import hashlib
import itertools
import os
import struct

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageCms, TiffImagePlugin

from langcbm.images import source
from langcbm.images.decode import decode_image, hash_pixels
from langcbm.images.source import UnreadableImageError, hash_source

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 20, 3), dtype=np.uint8)


def save_image(image, path, **options):
    image.save(path, **options)
    return path


def test_lossless_formats_decode_to_same_pixels(tmp_path):
    image = Image.fromarray(PIXELS)
    paths = [
        save_image(image, tmp_path / f"a.{kind}", lossless=True) for kind in ("png", "bmp", "webp")
    ]
    paths += [save_image(image, tmp_path / "no_extension", format="TIFF")]
    assert {hash_pixels(decode_image(path)) for path in paths} == {hash_pixels(image)}


@pytest.mark.parametrize("kind", ["png", "tiff"])
def test_exif_orientation_is_applied_once(tmp_path, kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = save_image(Image.fromarray(np.rot90(PIXELS)), tmp_path / f"a.{kind}", exif=exif)
    np.testing.assert_array_equal(decode_image(path), PIXELS)
    np.testing.assert_array_equal(decode_image(decode_image(path)), PIXELS)
    with Image.open(path) as opened:
        np.testing.assert_array_equal(decode_image(opened), PIXELS)


def test_file_content_decodes_and_hashes_like_its_path(tmp_path):
    path = save_image(Image.fromarray(PIXELS), tmp_path / "a.png")
    content = path.read_bytes()
    np.testing.assert_array_equal(decode_image(content), PIXELS)
    assert hash_source(content) == hash_source(path) == hashlib.sha256(content).hexdigest()
    assert hash_source(tmp_path) is None


@pytest.mark.parametrize("encode", [imagecodecs.png_encode, imagecodecs.tiff_encode])
@pytest.mark.parametrize("scale", [257, 256, 16, 1])
def test_16_bit_samples_are_scaled_by_depth_in_use(encode, scale):
    samples = PIXELS.astype(np.uint16) * scale
    np.testing.assert_array_equal(decode_image(encode(samples)), PIXELS)
    gray = decode_image(encode(samples[..., 0].copy()))
    np.testing.assert_array_equal(gray.getchannel("G"), PIXELS[..., 0])


def test_dark_16_bit_image_stays_dark():
    dark = PIXELS // 20
    np.testing.assert_array_equal(decode_image(imagecodecs.png_encode(dark * np.uint16(257))), dark)


def test_tiff_layouts_decode_to_same_pixels(tmp_path):
    samples = PIXELS * np.uint16(257)
    planes = np.moveaxis(samples, -1, 0).copy()
    content = imagecodecs.tiff_encode(planes, photometric="rgb", planarconfig="separate")
    np.testing.assert_array_equal(decode_image(content), PIXELS)
    inverted = imagecodecs.tiff_encode(~samples[..., 0], photometric="miniswhite")
    np.testing.assert_array_equal(decode_image(inverted).getchannel("G"), PIXELS[..., 0])
    with TiffImagePlugin.AppendingTiffWriter(tmp_path / "a.tiff", new=True) as file:
        Image.fromarray(PIXELS).save(file, "TIFF")
        file.newFrame()
        Image.fromarray(PIXELS[::2, ::2]).save(file, "TIFF", tiffinfo={254: 1})
    np.testing.assert_array_equal(decode_image(tmp_path / "a.tiff"), PIXELS)


def test_palette_and_cmyk_images_decode_to_rgb(tmp_path):
    image = Image.fromarray(PIXELS)
    np.testing.assert_array_equal(
        decode_image(save_image(image.convert("CMYK"), tmp_path / "a.tiff")), PIXELS
    )
    palette = image.quantize(16)
    assert (
        decode_image(save_image(palette, tmp_path / "a.png")).tobytes()
        == palette.convert("RGB").tobytes()
    )


def test_cmyk_follows_icc_profile(tmp_path):
    # A printer profile that maps every CMYK value to a gray of lightness 50.
    ramp = bytes(range(256))
    table = (
        b"mft1"
        + bytes([0, 0, 0, 0, 4, 3, 2, 0])
        + (np.eye(3, dtype=int) << 16).astype(">i4").tobytes()
    )
    table += 4 * ramp + 16 * bytes([128, 128, 128]) + 3 * ramp
    srgb_profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    header = (
        struct.pack(">I", 144 + len(table))
        + srgb_profile[4:12]
        + b"prtrCMYKLab "
        + srgb_profile[24:128]
    )
    profile = header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
    path = save_image(
        Image.new("CMYK", (4, 4), (255, 0, 0, 0)), tmp_path / "a.tiff", icc_profile=profile
    )
    assert decode_image(path).getpixel((0, 0)) == pytest.approx((119, 119, 119), abs=2)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_is_white_and_fully_transparent_image_is_rejected(tmp_path, mode):
    options = {"transparency": 0} if mode == "P" else {}
    image = Image.new(mode, (4, 4))
    with pytest.raises(UnreadableImageError, match="fully transparent"):
        decode_image(save_image(image, tmp_path / "a.png", **options))
    image.putpixel((1, 1), {"RGBA": (9, 9, 9, 255), "LA": (9, 255), "P": 1}[mode])
    if mode == "P":
        image.putpalette([0, 0, 0, 9, 9, 9])
    decoded = decode_image(save_image(image, tmp_path / "a.png", **options))
    assert (decoded.getpixel((0, 0)), decoded.getpixel((1, 1))) == ((255, 255, 255), (9, 9, 9))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_damaged_metadata_raises_only_unreadable_image_error(tmp_path):
    exif = Image.Exif()
    exif.update({0x0112: 6, 0x010F: "Maker", 0x011A: 72.0})
    intact = save_image(Image.fromarray(PIXELS), tmp_path / "a.jpg", exif=exif).read_bytes()
    outcomes = set()
    for index, byte in itertools.product(range(100), (1, 3, 5, 255)):
        (tmp_path / "b.jpg").write_bytes(intact[:index] + bytes([byte]) + intact[index + 1 :])
        try:
            outcomes.add(decode_image(tmp_path / "b.jpg").mode)
        except UnreadableImageError:
            outcomes.add("rejected")
    assert outcomes == {"RGB", "rejected"}


def test_invalid_input_is_rejected_with_reason(tmp_path, monkeypatch):
    image = Image.fromarray(PIXELS)
    intact = save_image(image, tmp_path / "whole.png")
    (tmp_path / "cut.png").write_bytes(intact.read_bytes()[:300])
    (tmp_path / "text.jpg").write_text("hello")
    save_image(image, tmp_path / "stack.tiff", save_all=True, append_images=[image])
    save_image(Image.new("F", (4, 4)), tmp_path / "float.tiff")
    os.mkfifo(tmp_path / "pipe.png")
    for name, reason in {
        "cut.png": "truncated",
        "text.jpg": "not a JPEG",
        "stack.tiff": "holds 2 frames",
        "float.tiff": "floating-point",
        "pipe.png": "not a file",
        "": "not a file",
        "absent.png": "No such file",
    }.items():
        with pytest.raises(UnreadableImageError, match=reason):
            decode_image(tmp_path / name)
    monkeypatch.setattr(source, "MAX_PIXELS", 100)
    with pytest.raises(UnreadableImageError, match="20 x 12 pixels is over the limit"):
        decode_image(intact)
    monkeypatch.setattr(source, "MAX_IMAGE_BYTES", 100)
    with pytest.raises(UnreadableImageError, match="limit of 100 bytes"):
        decode_image(intact)
    with Image.open(tmp_path / "stack.tiff") as stack:
        monkeypatch.undo()
        with pytest.raises(UnreadableImageError, match="holds 2 frames"):
            decode_image(stack)
