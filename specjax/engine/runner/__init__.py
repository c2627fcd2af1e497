"""Compiles the programs, and runs the batches that the scheduler chooses."""
