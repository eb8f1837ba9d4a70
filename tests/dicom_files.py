"""Small DICOM files, made as a modality would write them."""

import io

import imagecodecs
import numpy as np
from pydicom import Dataset, FileMetaDataset, config, uid
from pydicom.encaps import encapsulate

PATIENT_NAME = "Zyxwv^Quirinus"
GRAYSCALE_PIXELS = (
    np.random.default_rng(0).permutation(np.arange(960) % 256).astype(np.uint8).reshape(24, 40)
)
RGB_PIXELS = np.stack(
    [GRAYSCALE_PIXELS, GRAYSCALE_PIXELS[::-1], GRAYSCALE_PIXELS[:, ::-1]], axis=-1
)


def _lossless_jpeg(samples, bits):
    colours = {"colorspace": "RGB", "outcolorspace": "RGB"} if samples.ndim == 3 else {}
    return imagecodecs.jpeg8_encode(samples, lossless=True, bitspersample=bits, **colours)


ENCODERS = {
    uid.JPEGLosslessSV1: _lossless_jpeg,
    uid.JPEGLSLossless: lambda samples, _: imagecodecs.jpegls_encode(samples),
    uid.JPEG2000Lossless: lambda samples, bits: imagecodecs.jpeg2k_encode(
        samples, codecformat="J2K", reversible=True, mct=False, bitspersample=bits
    ),
}


def make_dicom(
    samples=GRAYSCALE_PIXELS, syntax=uid.ExplicitVRLittleEndian, *, frames=None, **elements
):
    """The file's content. `frames` are compressed already; an element set to None is left out."""
    bits = elements.get("BitsStored", 8 * samples.itemsize)
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    if syntax in ENCODERS and not frames:
        frames = [bytes(ENCODERS[syntax](samples, bits))]
    order = ">" if syntax == uid.ExplicitVRBigEndian else "<"
    native = samples.astype(samples.dtype.newbyteorder(order)).tobytes()
    colour = samples.ndim == 3
    defaults = {
        "SOPClassUID": uid.SecondaryCaptureImageStorage,
        "SOPInstanceUID": "1.2.3.4.5",
        "SeriesInstanceUID": "1.2.3.4",
        "StudyInstanceUID": "1.2.3",
        "PatientName": PATIENT_NAME,
        "PatientID": "007",
        "Rows": samples.shape[0],
        "Columns": samples.shape[1],
        "SamplesPerPixel": 3 if colour else 1,
        "PlanarConfiguration": 0 if colour else None,
        "PhotometricInterpretation": "RGB" if colour else "MONOCHROME2",
        "BitsAllocated": 8 * samples.itemsize,
        "BitsStored": bits,
        "HighBit": bits - 1,
        "PixelRepresentation": int(samples.dtype.kind == "i"),
        "PixelData": encapsulate(frames, has_bot=False) if frames else native,
    }
    content = io.BytesIO()
    with config.disable_value_validation():
        dataset.update({k: v for k, v in (defaults | elements).items() if v is not None})
        if syntax == uid.RLELossless:
            dataset.compress(syntax, encoding_plugin="pydicom", generate_instance_uid=False)
        dataset.file_meta.TransferSyntaxUID = syntax
        dataset.save_as(content, enforce_file_format=True)
    return content.getvalue()


def make_sequence(**elements):
    """A sequence with one item."""
    dataset = Dataset()
    dataset.update(elements)
    return [dataset]
