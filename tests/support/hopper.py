"""The platform on which the Hopper kernels are tested."""

from dataclasses import replace

import jax
import pytest

from specjax.ops.platforms.select import choose_platform


def checked_hopper():
    """The Hopper platform: on a card, or in the interpreter with all of its checks."""
    if jax.default_backend() == "cpu":
        if jax.__version_info__ < (0, 12, 1):
            pytest.skip("The GPU interpreter needs JAX 0.12.1")
        platform = choose_platform("cpu", {"attention": "interpret-gpu"})
        checks = platform.kernels.interpreter(detect_races=True, out_of_bounds_reads="raise")
        return replace(platform, kernels=replace(platform.kernels, interpret=checks))
    if getattr(jax.devices()[0], "compute_capability", None) != "9.0":
        pytest.skip("It needs a Hopper GPU or a CPU")
    return choose_platform("gpu", {"attention": "pallas"})
