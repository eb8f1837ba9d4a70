"""Time and peak memory of decoding in the scoring threads: decode_memory.py IMAGE [COUNT]"""

import resource
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from langcbm.images.preprocessing import ImageSettings
from langcbm.vlm.batching import DECODER_THREAD_COUNT, preprocess_source


def main() -> None:
    paths = [sys.argv[1]] * int(sys.argv[2] if len(sys.argv) > 2 else DECODER_THREAD_COUNT)
    settings, start = ImageSettings(size=128), time.process_time()
    with ThreadPoolExecutor(DECODER_THREAD_COUNT) as pool:
        reasons = set(pool.map(lambda path: preprocess_source(path, settings).reason, paths))
    milliseconds = 1000 * (time.process_time() - start) / len(paths)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"{milliseconds:.2f} CPU ms an image, peak memory {peak:.2f} GB", *reasons)


if __name__ == "__main__":
    main()
