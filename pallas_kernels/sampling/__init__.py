"""Logit processing and sampling in one launch, with one program for each row of logits.

`row` and `cuts` hold the algorithm, which is the same everywhere. `hopper`, `triton` and `tpu` each
say how to launch it, and how to read and write a tile.
"""
