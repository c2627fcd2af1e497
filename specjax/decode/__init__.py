"""The device side of decoding: prefill, the round and the acceptance rules."""
