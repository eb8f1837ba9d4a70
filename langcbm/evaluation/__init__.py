"""Model evaluation: metrics with confidence intervals, intervention curves and the model card."""
