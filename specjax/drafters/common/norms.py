"""Norms for drafters, whose bits may depend on the batch."""

from specjax.models.layers.norms import RMSNorm
from specjax.models.target import States
from specjax.ops.api import Live
from specjax.ops.reference import ReferenceKernels
from specjax.ops.reference.dense import rms_norm


def fusable_norm(norm: RMSNorm, x: States, live: Live) -> States:
    """`norm(x, live)`, in a form that XLA can fuse even where a back end has a kernel."""
    if not isinstance(norm.kernels, ReferenceKernels):  # the CPU's skip padding, which pays more
        return norm(x, live)
    return norm.kernels.as_activation(rms_norm(x, norm.spec.weight, norm.epsilon, live))
