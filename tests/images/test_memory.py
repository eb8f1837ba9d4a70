import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import imagecodecs
import numpy as np
import pytest
from PIL import Image, PngImagePlugin
from pydicom import uid

from langcbm.images import decode, memory
from langcbm.images.decode import open_image
from langcbm.images.memory import WeightedSemaphore
from langcbm.images.preprocessing import ImageSettings
from langcbm.vlm.batching import preprocess_source
from tests.dicom_files import GRAYSCALE_PIXELS, RGB_PIXELS, make_dicom
from tests.images.samples import encode, encode_line

SETTINGS = ImageSettings(size=32)
PNG = encode(RGB_PIXELS, "PNG")


def measure_concurrency(monkeypatch, sources, expected_count):
    """Return the most images that were between decoding and preprocessing at one time."""
    active, counts, preprocess = [], [], decode.preprocess_with_geometry
    # Holds each group until it is complete, so too little concurrency fails as well.
    barrier, excess = threading.Barrier(expected_count, timeout=30), threading.Event()

    def count_and_preprocess(image, settings):
        active.append(image)
        counts.append(len(active))
        barrier.wait()
        excess.wait(0.05)  # time for one image too many to arrive
        active.pop()
        return preprocess(image, settings)

    monkeypatch.setattr(decode, "preprocess_with_geometry", count_and_preprocess)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda source: preprocess_source(source, SETTINGS), sources))
    assert [result.reason for result in results] == [""] * len(sources)
    return max(counts)


@pytest.mark.parametrize("content", [PNG, make_dicom(GRAYSCALE_PIXELS)], ids=["png", "dicom"])
@pytest.mark.parametrize(("capacity", "expected_count"), [(500, 1), (2000, 2), (10**6, 4)])
def test_pixel_budget_bounds_concurrent_images(monkeypatch, content, capacity, expected_count):
    monkeypatch.setattr(decode, "PIXEL_BUDGET", WeightedSemaphore(capacity))
    assert measure_concurrency(monkeypatch, [content] * 4, expected_count) == expected_count


def test_byte_budget_bounds_concurrent_files(monkeypatch, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    monkeypatch.setattr(memory, "FILE_BYTE_BUDGET", WeightedSemaphore(2 * len(PNG)))
    assert measure_concurrency(monkeypatch, [tmp_path / "a.png"] * 4, 2) == 2


def test_open_image_propagates_error_and_releases_budget(monkeypatch):
    monkeypatch.setattr(decode, "PIXEL_BUDGET", budget := WeightedSemaphore(1))
    with pytest.raises(KeyError), open_image(PNG, 2):
        raise KeyError
    assert budget._available == 1


@pytest.mark.parametrize(
    ("owner", "name", "error", "content"),
    [
        (PngImagePlugin.PngImageFile, "load_prepare", MemoryError(), PNG),
        (PngImagePlugin.PngImageFile, "load_prepare", OSError("out of memory error"), PNG),
        (
            imagecodecs,
            "jpegls_decode",
            MemoryError(),
            make_dicom(GRAYSCALE_PIXELS, uid.JPEGLSLossless),
        ),
        (
            imagecodecs,
            "jpeg8_decode",
            RuntimeError("Insufficient memory (case 4)"),
            make_dicom(GRAYSCALE_PIXELS, uid.JPEGLosslessSV1),
        ),
        (Image.Image, "resize", MemoryError(), PNG),
    ],
    ids=["pillow", "pillow codec", "dicom plug-in", "libjpeg", "resize"],
)
@pytest.mark.parametrize("fits_alone", [True, False])
def test_allocation_failure_is_retried_exclusively_and_not_reported_as_damage(
    monkeypatch, owner, name, error, content, fits_alone
):
    original, was_alone = getattr(owner, name), []

    def allocate(*arguments, **options):
        was_alone.append(memory.PIXEL_BUDGET._available == 0)
        if not (fits_alone and was_alone[-1]):
            raise error
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, allocate)
    result = preprocess_source(content, SETTINGS)

    assert was_alone[:2] == [False, True]
    assert result.reason_code == ("" if fits_alone else "out_of_memory")
    assert (result.pixels is not None, len(result.sha256)) == (fits_alone, 64)


def test_file_too_large_to_read_is_out_of_memory(monkeypatch, tmp_path):
    def read_file(_):
        raise MemoryError

    (tmp_path / "a.png").write_bytes(PNG)
    monkeypatch.setattr(memory, "read_file", read_file)
    assert preprocess_source(tmp_path / "a.png", SETTINGS).reason_code == "out_of_memory"


_UNDER_MEMORY_LIMITS = """
import resource, sys
from pathlib import Path
import imagecodecs
from langcbm.images.preprocessing import ImageSettings
from langcbm.vlm.batching import preprocess_source

settings, unlimited = ImageSettings(size=32), resource.getrlimit(resource.RLIMIT_AS)
for path in sys.argv[1:]:
    assert not preprocess_source(path, settings).reason
    for megabytes in range(0, 36, 7):
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (megabytes << 20), unlimited[1]))
        result = preprocess_source(path, settings)
        resource.setrlimit(resource.RLIMIT_AS, unlimited)
        print(Path(path).name, result.reason_code or "decoded")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS and /proc")
def test_native_decoders_under_memory_limit_never_report_damage(tmp_path, monkeypatch):
    samples = np.zeros((1500, 1500, 3), np.uint8)
    contents = {
        "jpeg": encode(samples, "JPEG", progressive=True),
        "webp": encode(samples, "WEBP", method=0),
        "lossless-webp": encode(samples, "WEBP", lossless=True, method=0),
        "tiff": encode(samples, "TIFF", compression="tiff_lzw", strip_size=1 << 30),
        "jpeg-2000": make_dicom(samples[..., 0], uid.JPEG2000Lossless),
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")  # freed buffers leave the address space
    command = [sys.executable, "-c", _UNDER_MEMORY_LIMITS, *(tmp_path / name for name in contents)]

    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()

    assert {line.split()[1] for line in lines} == {"decoded", "out_of_memory"}
    assert {f"{name} out_of_memory" for name in contents} <= set(lines)


def test_damaged_file_is_unreadable():
    for content in (
        PNG[:300],
        encode(RGB_PIXELS, "WEBP")[:200],
        make_dicom(GRAYSCALE_PIXELS)[:-100],
    ):
        assert preprocess_source(content, SETTINGS).reason_code == "unreadable"


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("crop", [None, 0.5, 0.01])
def test_extreme_aspect_ratio_never_raises(crop):
    settings = ImageSettings(size=32, crop=crop)
    for length, reason_code in [(1, ""), (200_000, ""), (1_000_001, "unreadable")]:
        for size in ((length, 1), (1, length)):
            assert preprocess_source(encode_line(*size), settings).reason_code == reason_code
    assert "99000000 x 1" in preprocess_source(encode_line(99_000_000, 1), settings).reason
    assert preprocess_source(Image.new("RGB", (0, 5)), settings).reason_code == "unreadable"


def test_preprocessing_error_fails_only_that_image(monkeypatch):
    monkeypatch.setattr(decode, "preprocess_with_geometry", lambda *_: 1 / 0)
    result = preprocess_source(PNG, SETTINGS)
    assert result.reason_code == "unreadable"
    assert "40 x 24 pixels cannot be preprocessed" in result.reason
