"""The judge: a language model that matches free-form statements to concepts by entailment."""
