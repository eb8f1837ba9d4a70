"""Supervised fine-tuning (SFT) of the VLM."""
