"""Opens a DICOM file so that nothing in its header reaches a message, a warning or a log."""

import io
import logging
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from pydicom import Dataset, dcmread, uid
from pydicom.filereader import read_dataset, read_preamble

from langcbm.errors import LangCBMError
from langcbm.images.memory import raise_if_allocation_failed
from langcbm.images.source import DecoderError, check_byte_count

_LIBRARIES = ("pydicom", "highdicom")
_TRANSFER_SYNTAX_BY_ENCODING = {
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}


@contextmanager
def redact_dicom_errors(reason: str) -> Iterator[None]:
    """Replace any library error with `DecoderError(reason)`, since they quote header values.

    The libraries' warnings and logs stay disabled afterwards: both settings are global, and other
    threads may be reading.
    """
    for library in _LIBRARIES:
        warnings.filterwarnings("ignore", module=library)
        logger = logging.getLogger(library)
        logger.handlers, logger.propagate = [logging.NullHandler()], False
    try:
        yield
    except LangCBMError:
        raise
    except Exception as error:  # on damaged bytes they raise any exception type
        raise_if_allocation_failed(error)
        raise DecoderError(reason) from None


def read_dicom(content: bytes, *, include_pixels: bool = True) -> Dataset:
    """Parse `content`. Values are parsed lazily, so access them inside `redact_dicom_errors`."""
    with redact_dicom_errors("its DICOM header is truncated or damaged"):
        measure_inflated_size(content)
        dataset = dcmread(io.BytesIO(content), force=True, stop_before_pixels=not include_pixels)
        if not dataset.file_meta.get("TransferSyntaxUID"):
            implicit, little_endian = map(bool, dataset.original_encoding)
            dataset.file_meta.TransferSyntaxUID = _TRANSFER_SYNTAX_BY_ENCODING[
                implicit, little_endian
            ]
        return dataset


def measure_inflated_size(content: bytes) -> int:
    """Return the size of a deflated dataset, or 0 for any other.

    One over `MAX_IMAGE_BYTES` is rejected here, because pydicom inflates the whole file before
    there is a header to check.
    """
    if uid.DeflatedExplicitVRLittleEndian.encode() not in content:  # faster than parsing
        return 0
    stream = io.BytesIO(content)
    read_preamble(stream, force=True)
    meta = read_dataset(stream, False, True, stop_when=lambda tag, *_: tag.group != 2)
    if meta.get("TransferSyntaxUID") != uid.DeflatedExplicitVRLittleEndian:
        return 0
    inflater, size = zlib.decompressobj(-zlib.MAX_WBITS), 0
    while not inflater.eof and (chunk := stream.read(1 << 14)):
        size += len(inflater.decompress(chunk))
        check_byte_count(size)
    return size
