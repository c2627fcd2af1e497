"""The device side of decoding: prefill, the round, log-probabilities and traces."""
