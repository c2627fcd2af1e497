"""Distils a drafter from its target: the data, the loop and the saved result."""
