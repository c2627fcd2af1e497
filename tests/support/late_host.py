"""The command line on a host whose download takes longer than Gloo waits to connect."""

import time

from specjax.checkpoints.checkpoint import Checkpoint
from tests.support import one_bucket_host

LATE_SECONDS = 50
of_target = Checkpoint.of_target
delays = iter([LATE_SECONDS])


def download_slowly(*arguments):
    time.sleep(next(delays, 0))
    return of_target(*arguments)


Checkpoint.of_target = download_slowly
one_bucket_host.run()
