"""The command line with one batch bucket on the CPU kernels, so that it compiles less."""

import dataclasses
import sys

from specjax.__main__ import program
from specjax.ops.platforms import select


def with_one_bucket(make_platform):
    return lambda device: dataclasses.replace(make_platform(device), batch_buckets=())


def run():
    select.cpu_platform = with_one_bucket(select.cpu_platform)
    sys.exit(program())


if __name__ == "__main__":
    run()
