"""Reads checkpoints, from a local folder or from the Hugging Face hub."""
