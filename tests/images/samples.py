"""Files that decoder version 1 misreads or rejects, made from the pixels in `tests.dicom_files`."""

import io
import struct
import zlib

import imagecodecs
import numpy as np
from PIL import Image
from pydicom import uid

from tests.dicom_files import GRAYSCALE_PIXELS, RGB_PIXELS, make_dicom, make_sequence

GRAY_UINT16 = GRAYSCALE_PIXELS.astype(np.uint16)
GRAY_INT16 = GRAYSCALE_PIXELS.astype(np.int16)
RGB_UINT16 = RGB_PIXELS.astype(np.uint16)
GRADIENT = np.dstack([*np.indices((24, 40)) * 5 + 30, np.full((24, 40), 200)]).astype(np.uint8)


def encode(samples, kind, **options):
    Image.fromarray(samples).save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def add_alpha(samples, alpha):
    return np.dstack([samples, np.full(samples.shape[:2], alpha, samples.dtype)])


def encode_bare_jpeg(subsampling, application_segment=b""):
    """A YCbCr stream of `GRADIENT` whose JFIF segment is replaced by `application_segment`."""
    jpeg = encode(GRADIENT, "JPEG", quality=98, subsampling=subsampling)
    return jpeg[:2] + application_segment + jpeg[20:]


def encode_adobe_segment(transform):
    return b"\xff\xee\0\x0eAdobe\0\x64\0\0\0\0" + bytes([transform])


def wrap_jpeg(frame):
    return make_dicom(GRADIENT, uid.JPEGBaseline8Bit, frames=[frame])


def encode_with_voi_lut(samples, first_mapped, syntax=uid.ImplicitVRLittleEndian, **elements):
    """The table is a ramp of 256 entries. `first_mapped` is written as its 16 bits."""
    (table,) = make_sequence(LUTData=(np.arange(256, dtype="<u2") * 257).tobytes())
    table["LUTData"].VR = "OW"
    table.add_new("LUTDescriptor", "US", [256, first_mapped & 0xFFFF, 16])
    return make_dicom(samples, syntax, VOILUTSequence=[table], **elements)


def encode_with_padding(samples, border_values, padding_value, range_limit=None, **elements):
    """`samples` with a row of each of `border_values` below it."""
    border = np.array(border_values, samples.dtype).repeat(samples.shape[1])
    padded = np.vstack([samples, border.reshape(len(border_values), -1)])
    padding = {"PixelPaddingValue": padding_value, "PixelPaddingRangeLimit": range_limit}
    return make_dicom(padded, uid.ImplicitVRLittleEndian, **padding, **elements)


def encode_stack(tags):
    """A TIFF with three slices behind one directory."""
    return encode(GRAYSCALE_PIXELS, "TIFF", tiffinfo=tags) + 2 * GRAYSCALE_PIXELS[::-1].tobytes()


def encode_line(width, height):
    """A valid one-bit PNG of any size, without allocating its image."""

    def encode_chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    rows = zlib.compress(bytes(height * (1 + (width + 7) // 8)), 1)
    chunks = [b"IHDR" + struct.pack(">2I5B", width, height, 1, 0, 0, 0, 0), b"IDAT" + rows, b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(encode_chunk, chunks))


# Version 1 gives a visible image, which its models may have been trained on.
RESCALED = {
    "rgba": imagecodecs.png_encode(add_alpha(RGB_UINT16 * 16, 65535)),
    "dark dicom": make_dicom(GRAY_UINT16 * 18),
    "dark png": imagecodecs.png_encode(GRAY_UINT16 * 18),
    "padding": encode_with_padding(GRAY_INT16 * 4, [-32768], -32768),
    "signed tiff above zero": imagecodecs.tiff_encode(GRAY_INT16 * 4 + 100),
}
# Version 1 gives wrong colors or a uniform image, and version 2 the true image.
MISREAD = {
    "ycbcr": wrap_jpeg(encode_bare_jpeg("4:2:0")),
    "negative lut": encode_with_voi_lut(GRAY_UINT16, -1024, RescaleSlope=1, RescaleIntercept=-1024),
    "8 bits in rgba": imagecodecs.png_encode(add_alpha(RGB_UINT16, 65535)),
}
# Version 1 gives part of the file, or a blank image, and version 2 rejects it.
REJECTED = {
    "channels": imagecodecs.tiff_encode(
        np.moveaxis(RGB_PIXELS, -1, 0).copy(),
        photometric="minisblack",
        planarconfig="separate",
        extrasample="unspecified",
        compression="lzw",
    ),
    "imagej": encode_stack({270: "ImageJ=1.11a\nimages=3\nslices=3\n"}),
    "transparent": encode(add_alpha(RGB_PIXELS, 0), "PNG"),
    "window": make_dicom(GRAY_UINT16 + 9000, WindowCenter=100, WindowWidth=200),
}
