import io
import logging
import random
import traceback
import warnings

import imagecodecs
import numpy as np
import pytest
from PIL import Image
from pydicom import dcmread, uid
from pydicom.pixels import apply_modality_lut, apply_windowing, convert_color_space

from langcbm.images import source
from langcbm.images.decode import decode_image
from langcbm.images.source import UnreadableImageError
from tests.dicom_files import (
    ENCODERS,
    GRAYSCALE_PIXELS,
    PATIENT_NAME,
    RGB_PIXELS,
    make_dicom,
    make_sequence,
)

GRAY_UINT16 = GRAYSCALE_PIXELS.astype(np.uint16)
GRAY_INT16 = GRAYSCALE_PIXELS.astype(np.int16)
LOSSLESS = [*uid.UncompressedTransferSyntaxes, uid.RLELossless, *ENCODERS]
RAMP = np.arange(256, dtype="<u2")


def make_lut(entries, first, bits):
    return make_sequence(LUTDescriptor=[len(entries), first, bits], LUTData=entries.tobytes())


def compute_max_error(content, expected):
    return np.abs(np.asarray(decode_image(content), int) - np.atleast_3d(expected)).max()


@pytest.mark.parametrize("syntax", LOSSLESS, ids=lambda syntax: syntax.keyword)
def test_lossless_transfer_syntaxes_decode_to_same_pixels(syntax):
    assert compute_max_error(make_dicom(GRAYSCALE_PIXELS, syntax), GRAYSCALE_PIXELS) == 0
    assert (
        compute_max_error(make_dicom(GRAY_UINT16 * 16, syntax, BitsStored=12), GRAYSCALE_PIXELS)
        == 0
    )
    assert compute_max_error(make_dicom(GRAY_UINT16 * 257, syntax), GRAYSCALE_PIXELS) == 0
    assert compute_max_error(make_dicom(RGB_PIXELS, syntax), RGB_PIXELS) == 0
    assert (
        compute_max_error(make_dicom(RGB_PIXELS.astype(np.uint16) * 257, syntax), RGB_PIXELS) == 0
    )


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, *ENCODERS])
def test_signed_pixels_keep_their_sign(syntax):
    signed = GRAY_INT16 * 4 - 512
    samples = signed if syntax == uid.JPEG2000Lossless else signed.view(np.uint16)
    content = make_dicom(samples, syntax, PixelRepresentation=1, WindowCenter=0, WindowWidth=1024)
    assert compute_max_error(content, GRAYSCALE_PIXELS) == 0


WINDOW = {"WindowCenter": 1128, "WindowWidth": 256}
GRAYSCALE_ENCODINGS = {
    "inverted": (~GRAYSCALE_PIXELS, {"PhotometricInterpretation": "MONOCHROME1"}),
    "inverted, declared twice": (
        4095 - GRAY_UINT16 * 16,
        {
            "BitsStored": 12,
            "PhotometricInterpretation": "MONOCHROME1",
            "PresentationLUTShape": "INVERSE",
        },
    ),
    "inverted after its window": (
        1255 - GRAY_UINT16,
        {"PhotometricInterpretation": "MONOCHROME1", **WINDOW},
    ),
    "12 bits declared as 16": (GRAY_UINT16 * 16, {}),
    "noise in unused bits": (GRAY_UINT16 * 16 | 0xA000, {"BitsStored": 12}),
    "first of two windows": (
        GRAY_UINT16 + 1000,
        {"WindowCenter": [1128, 5], "WindowWidth": [256, 9]},
    ),
    "rescaled": (GRAY_UINT16 * 2, {"RescaleSlope": 0.5, "RescaleIntercept": 1000, **WINDOW}),
    "negative slope": (~GRAYSCALE_PIXELS, {"RescaleSlope": -1, "RescaleIntercept": 0}),
    "empty window": (GRAYSCALE_PIXELS, {"WindowCenter": "", "WindowWidth": "", "RescaleSlope": ""}),
    "signed without a window": (GRAY_INT16 * 3 - 100, {}),
    "modality table": (
        ~GRAYSCALE_PIXELS,
        {"ModalityLUTSequence": make_lut(1255 - RAMP, 0, 16), **WINDOW},
    ),
    "window table": (GRAY_UINT16 + 9, {"VOILUTSequence": make_lut(RAMP * 16, 9, 12), **WINDOW}),
    "long 8-bit table": (
        GRAY_UINT16 * 4,
        {"VOILUTSequence": make_lut(RAMP.repeat(4).astype("u1"), 0, 8)},
    ),
    "enhanced": (
        GRAY_UINT16,
        {
            "SharedFunctionalGroupsSequence": make_sequence(
                PixelValueTransformationSequence=make_sequence(
                    RescaleSlope=1, RescaleIntercept=1000
                )
            ),
            "PerFrameFunctionalGroupsSequence": make_sequence(
                FrameVOILUTSequence=make_sequence(**WINDOW)
            ),
        },
    ),
}


@pytest.mark.parametrize("encoding", GRAYSCALE_ENCODINGS)
def test_grayscale_encodings_decode_to_same_pixels(encoding):
    samples, elements = GRAYSCALE_ENCODINGS[encoding]
    assert (
        compute_max_error(
            make_dicom(samples, uid.ImplicitVRLittleEndian, **elements), GRAYSCALE_PIXELS
        )
        == 0
    )


@pytest.mark.parametrize("function", ["LINEAR", "LINEAR_EXACT", "SIGMOID"])
def test_windows_agree_with_pydicom(function):
    content = make_dicom(GRAYSCALE_PIXELS, WindowCenter=90, WindowWidth=21, VOILUTFunction=function)
    dataset = dcmread(io.BytesIO(content))
    assert (
        compute_max_error(
            content, apply_windowing(apply_modality_lut(GRAYSCALE_PIXELS, dataset), dataset)
        )
        <= 1
    )


def test_planar_ybr_and_palette_images_decode_to_rgb():
    planes = np.moveaxis(RGB_PIXELS, -1, 0).tobytes()
    assert (
        compute_max_error(
            make_dicom(RGB_PIXELS, PlanarConfiguration=1, PixelData=planes), RGB_PIXELS
        )
        == 0
    )
    ybr = convert_color_space(RGB_PIXELS, "RGB", "YBR_FULL")
    for syntax in (uid.ExplicitVRLittleEndian, uid.RLELossless, uid.JPEGLSLossless):
        assert (
            compute_max_error(
                make_dicom(ybr, syntax, PhotometricInterpretation="YBR_FULL"), RGB_PIXELS
            )
            <= 1
        )
    tables = {"Red": RAMP, "Green": 255 - RAMP, "Blue": RAMP // 2}
    expected = np.stack([table[GRAYSCALE_PIXELS] for table in tables.values()], axis=-1)
    for scale in (257, 1):
        palette = {"PhotometricInterpretation": "PALETTE COLOR"}
        for name, table in tables.items():
            palette[f"{name}PaletteColorLookupTableDescriptor"] = [256, 0, 16]
            palette[f"{name}PaletteColorLookupTableData"] = (table * scale).tobytes()
        assert compute_max_error(make_dicom(GRAYSCALE_PIXELS, **palette), expected) == 0


def test_encapsulated_jpeg_decodes_like_plain_jpeg():
    jpeg = io.BytesIO()
    Image.fromarray(RGB_PIXELS).save(jpeg, "JPEG")
    elements = {"frames": [jpeg.getvalue()], "PhotometricInterpretation": "YBR_FULL_422"}
    assert (
        compute_max_error(
            make_dicom(RGB_PIXELS, uid.JPEGBaseline8Bit, **elements), decode_image(jpeg.getvalue())
        )
        == 0
    )
    jpeg_12_bit = imagecodecs.jpeg8_encode(GRAY_UINT16 * 16 + 8, level=100, bitspersample=12)
    assert (
        compute_max_error(
            make_dicom(GRAY_UINT16, uid.JPEGExtended12Bit, frames=[jpeg_12_bit], BitsStored=12),
            GRAYSCALE_PIXELS,
        )
        == 0
    )


def test_file_without_preamble_is_decoded():
    content = make_dicom(GRAYSCALE_PIXELS, uid.ImplicitVRLittleEndian)
    assert compute_max_error(content[132:], GRAYSCALE_PIXELS) == 0
    assert compute_max_error(content[content.index(b"\x08\0\x16\0") :], GRAYSCALE_PIXELS) == 0


def test_invalid_dicom_is_rejected_with_reason(monkeypatch):
    jpeg = uid.JPEGLosslessSV1
    frame = bytes(ENCODERS[jpeg](GRAYSCALE_PIXELS, 8))
    for reason, content in [
        ("holds 2 frames", make_dicom(NumberOfFrames=2, PixelData=2 * GRAYSCALE_PIXELS.tobytes())),
        ("holds 3 frames", make_dicom(PixelData=3 * GRAYSCALE_PIXELS.tobytes())),
        ("holds 2 frames", make_dicom(GRAYSCALE_PIXELS, jpeg, frames=[frame, frame])),
        ("60000 x 60000 pixels is over the limit", make_dicom(Rows=60000, Columns=60000)),
        ("truncated", make_dicom(GRAYSCALE_PIXELS, jpeg, frames=[frame[:-200]])),
        ("damaged", make_dicom(GRAYSCALE_PIXELS.T, jpeg, frames=[frame])),
        ("more than 16 bits", make_dicom(GRAYSCALE_PIXELS.astype(np.uint32))),
        ("transfer syntax", make_dicom(GRAYSCALE_PIXELS, uid.MPEG4HP41, frames=[frame])),
        ("colour space", make_dicom(RGB_PIXELS, PhotometricInterpretation="HSV")),
        ("that is not an image", make_dicom(SOPClassUID=uid.BasicTextSRStorage, PixelData=None)),
    ]:
        with pytest.raises(UnreadableImageError, match=reason):
            decode_image(content)
    monkeypatch.setattr(source, "MAX_IMAGE_BYTES", 50_000)
    with pytest.raises(UnreadableImageError, match="limit of 50,000 bytes"):
        decode_image(make_dicom(np.zeros((300, 300), np.uint8), uid.DeflatedExplicitVRLittleEndian))


@pytest.mark.parametrize("syntax", LOSSLESS, ids=lambda syntax: syntax.keyword)
def test_truncated_or_damaged_file_raises_only_unreadable_image_error(syntax, capfd):
    intact, rng = make_dicom(GRAYSCALE_PIXELS, syntax), random.Random(0)
    for length in range(1, len(intact) - 8, 61):
        with pytest.raises(UnreadableImageError):
            decode_image(intact[:length])
    rejected_count = 0
    for _ in range(40):
        damaged = bytearray(intact)
        for index in rng.sample(range(132, 700), 3):
            damaged[index] = rng.randrange(256)
        try:
            assert decode_image(bytes(damaged)).mode == "RGB"
        except UnreadableImageError:
            rejected_count += 1
    assert rejected_count
    assert capfd.readouterr() == ("", "")


def test_header_text_is_absent_from_warnings_logs_and_errors(caplog):
    contents = [
        make_dicom(PhotometricInterpretation=PATIENT_NAME),
        make_dicom(SpecificCharacterSet="ISO_IR 100").replace(
            b"ISO_IR 100", PATIENT_NAME[:10].encode()
        ),
        make_dicom(WindowWidth="1234567890").replace(b"1234567890", PATIENT_NAME[:10].encode()),
        make_dicom(NumberOfFrames="1234567890").replace(b"1234567890", PATIENT_NAME[:10].encode()),
    ]
    errors = []
    with warnings.catch_warnings(record=True) as caught, caplog.at_level(logging.DEBUG):
        warnings.simplefilter("always")
        for content in contents:
            try:
                decode_image(content)
            except UnreadableImageError as error:
                errors += traceback.format_exception(error)
    assert errors
    assert PATIENT_NAME[:5] not in "".join(
        [*errors, caplog.text, *(str(w.message) for w in caught)]
    )
