"""Turns a conversation into token ids, so that the model reads all of it and nothing else."""
