"""`bench`: ablations, timed against plain decoding."""
