"""Measures the options that a drafter's config leaves open.

A reading is one choice of values for those options. Each reading is scored against the target, and
the best is loaded.
"""
