"""The command line on a host that stalls at random, so that its clock tells another story."""

import random
import time

from specjax.engine.runner.model_runner import ModelRunner
from tests.support import one_bucket_host


def stalling(execute, chance):
    def stall(*arguments):
        time.sleep(0.03 * (chance.random() < 0.1))
        return execute(*arguments)

    return stall


ModelRunner._run_round = stalling(ModelRunner._run_round, random.Random(0))
one_bucket_host.run()
