"""The operations of a model: a plain reference, CPU kernels, and the choice between them."""
