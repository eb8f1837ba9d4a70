"""The model card: the evaluation results on which a model owner decides to promote a version."""
