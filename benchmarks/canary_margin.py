"""How many canaries differ under rounding alone, and for other versions of a model.

python benchmarks/canary_margin.py MODEL_DIR [OTHER_MODEL_DIR ...]
"""

import sys
from dataclasses import replace

import numpy as np

import langcbm
from langcbm.scoring.bundle import CANARIES_FILENAME
from langcbm.vlm import canaries
from langcbm.vlm.generate import GenerateReadout


def main(directories: list[str]) -> None:
    model = langcbm.load(directories[0])
    record = canaries.Canaries.read_json(model.bundle.directory / CANARIES_FILENAME)
    size = model.bundle.manifest.image.size
    images = np.stack(
        [canaries.create_canary_image(seed, size) for seed in range(canaries.CANARY_COUNT)]
    )
    print(f"A server is refused above {canaries.MAX_CANARY_MISMATCH_FRACTION:.0%}.")
    for directory in directories:
        backbone = langcbm.load(directory).vlm.load_backbone()
        backbone.model.float()
        answers = GenerateReadout(backbone, model.schema).generate(
            images, canaries.CANARY_TOKEN_COUNT + 1
        )
        texts = [replace(answer, tokens=()) for answer in answers]
        for name, generations in {"log probabilities": answers, "text alone": texts}.items():
            distances = np.array(
                [record.compute_distance(*pair) for pair in enumerate(generations)]
            )
            print(
                f"{directory} in float32, by {name}: "
                f"{np.mean(distances > canaries.CANARY_LOGPROB_TOLERANCE):.0%} "
                f"differ; the median distance is {np.median(distances):.2f} nats."
            )


if __name__ == "__main__":
    main(sys.argv[1:])
