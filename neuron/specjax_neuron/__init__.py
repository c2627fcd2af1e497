"""specjax on AWS Trainium and Inferentia. An engine finds this package by its entry points."""

from specjax_neuron.stepping import Batch

__all__ = ["Batch"]
