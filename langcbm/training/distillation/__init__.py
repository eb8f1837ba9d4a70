"""Distillation: trains the small encoder that matches free-form statements to concepts."""
