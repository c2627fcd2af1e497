"""The device side of decoding: prefill, the round, acceptance rules and log-probabilities."""
