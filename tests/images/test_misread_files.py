"""Kinds of file that need more than a plain decoder, under each decoder version."""

import imagecodecs
import numpy as np
import pytest
from PIL import Image
from pydicom import uid

from langcbm.images.decode import check_image, decode_image, hash_image, hash_pixels, load_pixels
from langcbm.images.preprocessing import ImageSettings, preprocess_image
from langcbm.images.source import UnreadableImageError, is_image
from tests.dicom_files import ENCODERS, GRAYSCALE_PIXELS, RGB_PIXELS, make_dicom
from tests.images.samples import (
    GRADIENT,
    GRAY_INT16,
    GRAY_UINT16,
    MISREAD,
    REJECTED,
    RESCALED,
    RGB_UINT16,
    add_alpha,
    encode,
    encode_adobe_segment,
    encode_bare_jpeg,
    encode_line,
    encode_stack,
    encode_with_padding,
    encode_with_voi_lut,
    wrap_jpeg,
)

# `hash_pixels(decode(content))[:12]`, computed by the last release with only decoder version 1.
VERSION_1_HASHES = {
    "rgba": "0d31a0028eab",
    "dark dicom": "72c0cb0c6957",
    "dark png": "72c0cb0c6957",
    "padding": "d34cb43b8e7b",
    "signed tiff above zero": "99521209006f",
    "ycbcr": "860443cf2742",
    "channels": "7af8d2835685",
    "imagej": "7af8d2835685",
}


def decode_array(content, decoder_version=2):
    return np.asarray(decode_image(content, decoder_version), int)


def compute_max_error(content, expected):
    return np.abs(decode_array(content)[: len(expected)] - np.atleast_3d(expected)).max()


@pytest.mark.parametrize("encode_16_bit", [imagecodecs.png_encode, imagecodecs.tiff_encode])
@pytest.mark.parametrize("scale", [1, 16, 257])
@pytest.mark.parametrize("opaque", [255, 4095, 65535])
def test_opaque_alpha_does_not_change_16_bit_pixels(encode_16_bit, scale, opaque):
    assert compute_max_error(encode_16_bit(add_alpha(RGB_UINT16 * scale, opaque)), RGB_PIXELS) == 0


def test_16_bit_alpha_is_composited_in_every_layout():
    samples = add_alpha(RGB_UINT16 * 16, 65535)
    samples[:4] = (65535, 65535, 65535, 0)  # the color under zero alpha must not set the scale
    expected = RGB_PIXELS.copy()
    expected[:4] = 255
    planes = np.moveaxis(samples, -1, 0).copy()
    options = {"photometric": "rgb", "planarconfig": "separate", "extrasample": "unassalpha"}
    assert compute_max_error(imagecodecs.png_encode(samples), expected) == 0
    assert compute_max_error(imagecodecs.tiff_encode(planes, **options), expected) == 0
    assert (
        compute_max_error(imagecodecs.png_encode(samples[..., [0, 3]].copy()), expected[..., 0])
        == 0
    )

    premultiplied = add_alpha(RGB_UINT16 * 257 // 2, 32896)
    content = imagecodecs.tiff_encode(premultiplied, photometric="rgb", extrasample="assocalpha")
    assert compute_max_error(content, RGB_PIXELS // 2 + 127) <= 1


@pytest.mark.parametrize(
    "content",
    [
        encode_with_padding(GRAY_INT16 * 4, [-32768], -32768),
        encode_with_padding(GRAY_INT16 * 4, [-3000, -2500], -3000, -2000),
        encode_with_padding(GRAY_INT16 * 4, [32767], 32767),
        encode_with_padding(GRAY_UINT16 * 16, [65535], 65535),
        encode_with_padding(GRAY_UINT16, [4095], 4095, WindowCenter=128, WindowWidth=256),
        encode_with_padding(
            4095 - GRAY_UINT16 * 16,
            [65535, 65000],
            65535,
            65000,
            PhotometricInterpretation="MONOCHROME1",
        ),
    ],
    ids=["low", "range", "high", "unsigned", "windowed", "inverted"],
)
def test_dicom_padding_is_black_and_excluded_from_range(content):
    assert compute_max_error(content, GRAYSCALE_PIXELS) == 0
    assert not decode_array(content)[len(GRAYSCALE_PIXELS) :].any()


@pytest.mark.parametrize("scale", [2, 4, 15, 16, 17, 18, 64, 100])
@pytest.mark.parametrize(
    "encode_16_bit",
    [make_dicom, imagecodecs.png_encode, lambda samples: make_dicom(np.dstack([samples] * 3))],
    ids=["dicom", "png", "rgb dicom"],
)
def test_unwindowed_image_is_visible_and_robust_to_outlier(encode_16_bit, scale):
    samples = GRAY_UINT16 * scale
    plain = decode_array(encode_16_bit(samples))
    assert plain.max() >= 127
    assert np.corrcoef(plain[..., 0].ravel(), GRAYSCALE_PIXELS.ravel())[0, 1] > 0.999
    for outlier in (4200, 65535):
        samples[0, 0] = outlier
        assert np.abs(decode_array(encode_16_bit(samples)) - plain)[1:].max() <= 1


def test_unwindowed_dicom_with_few_levels_or_large_offset_has_contrast():
    for samples, bits in [
        (GRAY_UINT16 // 8, 12),
        (GRAY_UINT16 * 2, 12),
        (GRAY_UINT16 * 4 + 32768, 16),
    ]:
        assert np.ptp(decode_array(make_dicom(samples, BitsStored=bits))) >= 63
    signed = GRAY_INT16 * 3 - 100
    signed[0, :2] = (-32768, 32767)
    assert np.abs(decode_array(make_dicom(signed))[1:, :, 0] - GRAYSCALE_PIXELS[1:]).max() <= 1


def test_jpeg_colors_follow_stream_where_it_contradicts_header():
    for stream in (
        encode_bare_jpeg("4:2:0"),
        encode_bare_jpeg("4:2:2"),
        encode_bare_jpeg("4:4:4", encode_adobe_segment(1)),
        encode(GRADIENT, "JPEG", quality=98, subsampling="4:4:4"),
        encode(GRADIENT, "JPEG", quality=98, keep_rgb=True),
    ):
        assert compute_max_error(wrap_jpeg(stream), GRADIENT) <= 6


def test_jpeg_stream_without_color_markers_follows_header():
    options = {"colorspace": "YCbCr", "outcolorspace": "YCbCr", "subsampling": "444"}
    unconverted = imagecodecs.jpeg8_encode(GRADIENT, level=98, **options)
    assert compute_max_error(wrap_jpeg(unconverted[:2] + unconverted[20:]), GRADIENT) <= 3


@pytest.mark.parametrize("syntax", ENCODERS, ids=lambda syntax: syntax.keyword)
@pytest.mark.parametrize(
    "padding", [b"\xff" * 41, b"\0\xff" * 20, b" " * 16], ids=["ff", "00ff", "spaces"]
)
def test_padding_may_follow_end_marker_but_not_replace_it(syntax, padding):
    stream = bytes(ENCODERS[syntax](GRAYSCALE_PIXELS, 8))
    assert (
        compute_max_error(
            make_dicom(GRAYSCALE_PIXELS, syntax, frames=[stream + padding]), GRAYSCALE_PIXELS
        )
        == 0
    )
    with pytest.raises(UnreadableImageError, match="truncated"):
        decode_image(make_dicom(GRAYSCALE_PIXELS, syntax, frames=[stream[:-200] + padding]))


def test_thumbnail_end_marker_does_not_hide_truncated_jpeg():
    stream = encode_bare_jpeg("4:2:0", b"\xff\xe1\0\x04\xff\xd9")
    with pytest.raises(UnreadableImageError, match="truncated"):
        decode_image(wrap_jpeg(stream[:-40]))


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian])
def test_voi_lut_start_sign_follows_modality_values(syntax):
    rescale = {"RescaleSlope": 1, "RescaleIntercept": -1024}
    for content in (
        encode_with_voi_lut(GRAY_UINT16, -1024, syntax, **rescale),
        encode_with_voi_lut(GRAY_UINT16 + 924, -100, syntax, **rescale),
        encode_with_voi_lut(GRAY_INT16 - 50, -50, syntax),
        encode_with_voi_lut(GRAY_UINT16 + 40000, 40000, syntax),
        encode_with_voi_lut(GRAY_INT16, 40000, syntax, RescaleSlope=1, RescaleIntercept=40000),
    ):
        assert compute_max_error(content, GRAYSCALE_PIXELS) == 0


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (REJECTED["window"], "misses every pixel"),
        (make_dicom(GRAY_UINT16, WindowCenter=9000, WindowWidth=200), "misses every pixel"),
        (encode_with_voi_lut(GRAY_UINT16, 5000), "misses every pixel"),
        (
            encode_with_padding(GRAY_UINT16 + 900, [0], 0, WindowCenter=9, WindowWidth=9),
            "misses every",
        ),
        (
            make_dicom(GRAY_UINT16, PixelPaddingValue=0, PixelPaddingRangeLimit=255),
            "every pixel is DICOM pad",
        ),
        (REJECTED["transparent"], "fully transparent"),
        (imagecodecs.png_encode(add_alpha(RGB_UINT16 * 16, 0)), "fully transparent"),
        (REJECTED["channels"], "holds 3 channels"),
        (REJECTED["imagej"], "holds 3 frames"),
        (encode_stack({270: '{"shape": [3, 24, 40], "truncated": true}'}), "holds 3 frames"),
        (encode_stack({32997: 3}), "holds 3 frames"),
        (encode_stack({33629: (1, 1, 1)}), "holds 3 frames"),
        (encode_line(2_000_000, 1), "2000000 x 1 pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_blank_or_partial_image_is_rejected_but_has_hash(content, reason):
    assert len(hash_image(content)) == 64
    for function in (decode_image, check_image):
        with pytest.raises(UnreadableImageError, match=reason):
            function(content)


def test_single_imagej_slice_padded_rgb_tiff_and_uniform_image_are_decoded():
    single = encode(GRAYSCALE_PIXELS, "TIFF", tiffinfo={270: "ImageJ=1.54f\nimages=1\n"})
    padded = imagecodecs.tiff_encode(
        add_alpha(RGB_PIXELS, 0), photometric="rgb", extrasample="unspecified"
    )
    uniform = np.full((8, 8), 70, np.uint8)
    for content, expected in [
        (single, GRAYSCALE_PIXELS),
        (padded, RGB_PIXELS),
        (make_dicom(uniform), uniform),
    ]:
        check_image(content)
        assert compute_max_error(content, expected) == 0
        assert hash_image(content) == hash_pixels(decode_image(content, 1))


@pytest.mark.parametrize("decoder_version", [1, 2])
def test_signed_tiff_decodes_like_signed_dicom(decoder_version):
    samples = GRAY_INT16 * 6 - 700
    samples[0, 0] = 3000
    expected = decode_array(make_dicom(samples), decoder_version)
    for content in (imagecodecs.tiff_encode(samples), encode(samples.astype(np.int32), "TIFF")):
        np.testing.assert_array_equal(decode_array(content, decoder_version), expected)


def test_tiff_declared_sign_applies_without_negative_values_and_at_8_bits():
    assert compute_max_error(RESCALED["signed tiff above zero"], GRAYSCALE_PIXELS) == 0
    assert (
        compute_max_error(
            imagecodecs.tiff_encode((GRAY_INT16 - 128).astype(np.int8)), GRAYSCALE_PIXELS
        )
        == 0
    )


@pytest.mark.parametrize("suffix", ["66.4", "66.7", "66.8", "481.2", "481.11", "4.2", "67", "91.1"])
def test_segmentation_dose_and_similar_objects_are_not_images(suffix):
    content = make_dicom(SOPClassUID=f"1.2.840.10008.5.1.4.1.1.{suffix}")
    assert not is_image(content)
    with pytest.raises(UnreadableImageError, match="not an image"):
        decode_image(content)


def test_every_image_storage_class_is_an_image():
    names = [name for name in dir(uid) if "ImageStorage" in name]
    assert len(names) > 40
    assert [
        name for name in names if not is_image(make_dicom(SOPClassUID=getattr(uid, name)))
    ] == []


@pytest.mark.parametrize("name", RESCALED)
def test_decoder_version_1_pixels_are_unchanged(name):
    version_1 = decode_image(RESCALED[name], 1)
    assert hash_pixels(version_1)[:12] == VERSION_1_HASHES[name]
    for version in (1, 2):
        settings = ImageSettings(size=32, decoder_version=version)
        is_same = (
            load_pixels(RESCALED[name], settings) == preprocess_image(version_1, settings)
        ).all()
        assert is_same == (version == 1)


@pytest.mark.parametrize("name", MISREAD | REJECTED)
def test_decoder_version_1_asks_for_retraining_where_it_would_misread(name):
    with pytest.raises(UnreadableImageError, match="needs retraining"):
        decode_image((MISREAD | REJECTED)[name], 1)


@pytest.mark.parametrize("name", VERSION_1_HASHES)
def test_hash_image_equals_version_1_hash(name):
    assert hash_image((RESCALED | MISREAD | REJECTED)[name])[:12] == VERSION_1_HASHES[name]


def test_hash_image_distinguishes_images_blank_under_version_1():
    rescale = {"RescaleSlope": 1, "RescaleIntercept": -1024}
    contents = [
        content
        for gray in (GRAYSCALE_PIXELS, GRAYSCALE_PIXELS[::-1])
        for content in (
            encode_with_voi_lut(gray.astype(np.uint16), -1024, **rescale),
            make_dicom(gray, WindowCenter=-900, WindowWidth=9),
            encode(add_alpha(np.dstack([gray] * 3), 0), "PNG"),
        )
    ]
    identities = [hash_image(content) for content in contents]
    assert len(set(identities)) == len(contents)
    assert identities[0] == hash_image(Image.fromarray(GRAYSCALE_PIXELS))
