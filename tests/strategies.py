"""Random schemas and annotations for property tests."""

from hypothesis import strategies as st

from langcbm.concepts.schema import Schema

# Values inside values, shared beginnings, signs, numbers, accents and regular-expression marks.
WORDS = [
    *("blue", "light blue", "light green", "segmented", "unsegmented", "nil", "None"),
    *("1", "1.5", "007", "+", "++", "HER2+", "HER2-", "a|b", "(c)", "grün", "赤"),
]
TEMPLATES = ["Part %d is {value}.", "There are {value} marks on part %d.", "Part %d: {value}."]


@st.composite
def schemas(draw):
    groups = {}
    for index in range(draw(st.integers(1, 4))):
        kind = draw(st.sampled_from(["one-of", "any-of", "yes-no"]))
        if kind == "yes-no":
            values = {
                "1": {"sentence": f"It has a mark {index}."},
                "0": {"sentence": f"It has no mark {index}."},
            }
            groups[f"g{index}"] = {"kind": kind, "values": values}
            continue
        groups[f"g{index}"] = {
            "kind": kind,
            "template": draw(st.sampled_from(TEMPLATES)) % index,
            "values": draw(st.lists(st.sampled_from(WORDS), min_size=2, max_size=5, unique=True)),
            "none": f"Part {index} is bare." if kind == "any-of" else None,
        }
    return Schema.parse({"groups": groups}, "strategy")


def annotations(schema, *, complete=False):
    answers = {
        name: st.sets(st.sampled_from(list(group.values))).map(
            lambda chosen, name=name: schema.parse_value(name, chosen)
        )
        if group.kind == "any-of"
        else st.sampled_from(list(group.values))
        for name, group in schema.groups.items()
    }
    if complete:
        return st.fixed_dictionaries(answers)
    return st.fixed_dictionaries({}, optional=answers)
