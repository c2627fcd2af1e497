"""Joins the processes of a job that spans hosts."""

import argparse
import contextlib
import os
import re
import sys
import time
from collections.abc import Iterator
from typing import Any

import jax

from specjax.cli.terminal import report
from specjax.utils.errors import OptionError, SpecjaxError, check_integer, show, summary

_LOOPBACK = ("localhost", "127.0.0.1", "[::1]")
# After an error, process 0 waits this long for the others to report theirs. JAX aborts them as
# soon as process 0 has ended.
_GRACE_SECONDS = 2


def add_cluster_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("several hosts", "Run the same command on each.").add_argument
    add("--distributed", action="store_true", help="let JAX find the others (TPU, Slurm, MPI)")
    add("--coordinator", metavar="HOST:PORT", help="or give the address of process 0, with:")
    add("--num-processes", type=int, metavar="N", help="how many there are")
    add("--process-id", type=int, metavar="I", help="which this is, counted from 0")


def _explicit_settings(coordinator: Any, num_processes: Any, process_id: Any) -> dict[str, Any]:
    """Checks the three flags, and returns the arguments of `jax.distributed.initialize`."""
    if None in (coordinator, num_processes, process_id):
        raise OptionError("--coordinator, --num-processes and --process-id go together.")
    if not (found := re.fullmatch(r"(.+):\d{1,5}", coordinator)):
        raise OptionError(f"--coordinator must be HOST:PORT, but got {show(coordinator)}.")
    return {
        "coordinator_address": coordinator,
        "num_processes": check_integer("--num-processes", num_processes, 1),
        "process_id": check_integer("--process-id", process_id, 0, num_processes - 1),
        "cluster_detection_method": "deactivate",  # detection would ask a cloud's metadata server
        "coordinator_bind_address": coordinator if found[1] in _LOOPBACK else None,
    }


@contextlib.contextmanager
def joined(options: dict[str, Any]) -> Iterator[None]:
    """Runs the block as one process of a cluster, if the flags ask for that.

    The cluster's flags are removed from `options`.
    """
    coordinator = options.pop("coordinator", None)
    num_processes = options.pop("num_processes", None)
    process_id = options.pop("process_id", None)
    in_cluster = options.pop("distributed", False)
    settings = {}
    if any(flag is not None for flag in (coordinator, num_processes, process_id)):
        settings = _explicit_settings(coordinator, num_processes, process_id)
        in_cluster = True
    if in_cluster:
        # JAX's preemption service would swallow SIGTERM.
        jax.config.update("jax_enable_preemption_service", False)
        try:
            jax.distributed.initialize(**settings)
        except (ValueError, RuntimeError) as error:
            raise OptionError(
                f"The processes could not be joined ({summary(error)}). Outside a cluster that JAX "
                "knows, give --coordinator, --num-processes and --process-id."
            ) from error
    try:
        yield
    except SpecjaxError as error:
        if not in_cluster:
            raise
        report(f"specjax: error: {error}")
        sys.stderr.flush()
        if jax.process_index() == 0:
            time.sleep(_GRACE_SECONDS)
        # An orderly exit would wait for the other processes, which may be waiting for this one.
        os._exit(1)
