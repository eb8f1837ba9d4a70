"""Descriptions classified a second, with no VLM: text_to_label.py MODEL [--count N]

Each description has random values in a random order, so that with a schema of WBCAtt's size no
two are the same. The output says how many are distinct, since repeats are cheaper.
"""

import argparse
import random
import statistics
import time

import langcbm
from langcbm.concepts.schema import ConceptValue, Group, Schema


def sample_value(group: Group, rng: random.Random) -> ConceptValue:
    if group.is_multi_label:
        return tuple(value for value in group.values if rng.random() < 0.5)
    return rng.choice(list(group.values))


def sample_description(schema: Schema, rng: random.Random) -> str:
    annotation = {name: sample_value(group, rng) for name, group in schema.groups.items()}
    sentences = [concept.sentence for concept in schema.get_stated_concepts(annotation)]
    return schema.join_statements(rng.sample(sentences, len(sentences)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--count", type=int, default=20_000)
    arguments = parser.parse_args()
    model, rng = langcbm.load(arguments.model), random.Random(0)
    print(f"{len(model.schema.groups)} groups, one process, median of 5 rounds of new descriptions")
    for batch_size in (arguments.count, 32, 1):
        rates = []
        for _ in range(5):
            texts = [sample_description(model.schema, rng) for _ in range(arguments.count)]
            labelled, start = 0, time.perf_counter()
            for first in range(0, len(texts), batch_size):
                predictions = model.classify(texts[first : first + batch_size])
                labelled += sum(prediction.label is not None for prediction in predictions)
            rates.append(len(texts) / (time.perf_counter() - start))
        print(
            f"{batch_size:,} a call: {statistics.median(rates):,.0f} a second "
            f"({len(set(texts)):,} distinct and {labelled:,} labelled in the last round)"
        )


if __name__ == "__main__":
    main()
