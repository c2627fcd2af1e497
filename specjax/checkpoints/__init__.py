"""All knowledge of checkpoints on disk and on the hub."""
