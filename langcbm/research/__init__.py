"""The baselines and the studies that reproduce the paper."""
