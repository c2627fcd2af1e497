"""Reads quantised checkpoints, so that each quantised module looks like one `weight`."""
