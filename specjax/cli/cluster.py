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

_EXPLICIT = ("coordinator", "num_processes", "process_id")
_LOOPBACK = ("localhost", "127.0.0.1", "[::1]")
_GRACE_SECONDS = 2  # for the others to report, since JAX aborts them once process 0 is gone


def add_cluster_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("several hosts", "Run the same command on each.").add_argument
    add("--distributed", action="store_true", help="let JAX find the others (TPU, Slurm, MPI)")
    add("--coordinator", metavar="HOST:PORT", help="or give the address of process 0, with:")
    add("--num-processes", type=int, metavar="N", help="how many there are")
    add("--process-id", type=int, metavar="I", help="which this is, counted from 0")


def _explicit(coordinator: Any, count: Any, own: Any) -> dict[str, Any]:
    if None in (coordinator, count, own):
        raise OptionError("--coordinator, --num-processes and --process-id go together.")
    if not (found := re.fullmatch(r"(.+):\d{1,5}", coordinator)):
        raise OptionError(f"--coordinator must be HOST:PORT, but got {show(coordinator)}.")
    return {
        "coordinator_address": coordinator,
        "num_processes": check_integer("--num-processes", count, 1),
        "process_id": check_integer("--process-id", own, 0, count - 1),
        "cluster_detection_method": "deactivate",  # which would ask a cloud's metadata server
        "coordinator_bind_address": coordinator if found[1] in _LOOPBACK else None,
    }


@contextlib.contextmanager
def joined(options: dict[str, Any]) -> Iterator[None]:
    """Takes its own flags out of `options`."""
    given, detect = [options.pop(name, None) for name in _EXPLICIT], options.pop("distributed", 0)
    settings = _explicit(*given) if given != [None] * len(given) else {}
    if settings or detect:
        jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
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
        if not (settings or detect):
            raise
        report(f"specjax: error: {error}")
        sys.stderr.flush()
        time.sleep(_GRACE_SECONDS * (jax.process_index() == 0))
        os._exit(1)  # an orderly exit would wait for the others, who may be waiting for this one
