"""Drafters that score a whole block in one pass: one backbone, and a file for each head."""
