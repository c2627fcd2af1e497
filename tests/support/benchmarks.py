"""For tests that run a benchmark, but do not look at its bandwidth."""

from unittest import mock

from specjax.jobs.bench import bandwidth


def small_bandwidth_probe():
    """The real one reads a matrix that no cache holds, for seconds."""
    return mock.patch.object(bandwidth, "_SHAPE", (64, 64))
