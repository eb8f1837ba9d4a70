"""Reinforcement learning with GRPO, which allows the VLM to phrase concepts freely."""
