"""Target models: shared layers, and one short file per family."""
