"""The command line for short jobs: it compiles one batch bucket, and commits often."""

import dataclasses
import gc
import sys

from specjax.__main__ import program
from specjax.jobs.batch.disk import DiskOutput
from specjax.ops.platforms import select

COMMIT_SECONDS = 0.1


def with_one_bucket(make_platform):
    return lambda device: dataclasses.replace(make_platform(device), batch_buckets=())


def run():
    gc.set_threshold(200_000)  # as in conftest.py
    DiskOutput.commit_seconds = COMMIT_SECONDS
    select.cpu_platform = with_one_bucket(select.cpu_platform)
    sys.exit(program())


if __name__ == "__main__":
    run()
