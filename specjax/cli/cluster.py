"""Joins the processes of a job that spans hosts."""

import argparse
import contextlib
import math
import os
import re
import sys
import time
from collections.abc import Iterator
from typing import Any

import jax
from jax._src.clusters import ClusterEnv  # it has no public name

from specjax.cli.roll_call import RollCall
from specjax.cli.terminal import report
from specjax.utils.errors import (
    OptionError,
    SpecjaxError,
    check_integer,
    check_number,
    show,
    summary,
)

_LOOPBACK = ("localhost", "127.0.0.1", "[::1]")
# After an error, process 0 waits this long for the others to report theirs. JAX aborts them as
# soon as process 0 has ended.
_GRACE_SECONDS = 2
_JOIN_SECONDS = 300
_MOST_PROCESSES = 2**16


def add_cluster_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("several hosts", "Run the same command on each.").add_argument
    add("--distributed", action="store_true", help="let JAX find the others (TPU, Slurm, MPI)")
    add("--coordinator", metavar="HOST:PORT", help="or give the address of process 0, with:")
    add("--num-processes", type=int, metavar="N", help="how many there are")
    add("--process-id", type=int, metavar="I", help="which this is, counted from 0")
    waits = f"how long to wait for the others to start (default: {_JOIN_SECONDS})"
    add("--join-timeout", type=float, metavar="SECONDS", help=waits)


def _explicit_settings(coordinator: Any, num_processes: Any, process_id: Any) -> dict[str, Any]:
    """Checks the three flags, and returns the arguments of `jax.distributed.initialize`."""
    if None in (coordinator, num_processes, process_id):
        raise OptionError("--coordinator, --num-processes and --process-id go together.")
    found = re.fullmatch(r"(.+):(\d{1,5})", coordinator)
    if not found or not 0 < int(found[2]) < 2**16:
        raise OptionError(f"--coordinator must be HOST:PORT, but got {show(coordinator)}.")
    return {
        "coordinator_address": coordinator,
        "num_processes": check_integer("--num-processes", num_processes, 1, _MOST_PROCESSES),
        "process_id": check_integer("--process-id", process_id, 0, num_processes - 1),
        "cluster_detection_method": "deactivate",  # detection would ask a cloud's metadata server
        "coordinator_bind_address": coordinator if found[1] in _LOOPBACK else None,
    }


def _detected_settings(timeout: float) -> dict[str, Any]:
    """What JAX would find for itself, in Slurm's variables for instance."""
    address = os.environ.get("JAX_COORDINATOR_ADDRESS")
    address, num_processes, process_id, _ = ClusterEnv.auto_detect_unset_distributed_params(
        address, None, None, None, None, math.ceil(timeout)
    )
    if None in (address, num_processes, process_id):
        raise ValueError("no cluster was found")
    return {
        "coordinator_address": address,
        "num_processes": num_processes,
        "process_id": process_id,
    }


def _join(explicit: dict[str, Any] | None, timeout: float) -> None:
    # JAX's preemption service would swallow SIGTERM.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        settings = explicit or _detected_settings(timeout)
        roll_call = RollCall(settings["coordinator_address"], settings["num_processes"], timeout)
        is_public = not settings.get("coordinator_bind_address")
        roll_call.wait_for_all(settings["process_id"], on_all_interfaces=is_public)
        jax.distributed.initialize(**settings)
    except (ValueError, RuntimeError) as error:
        raise OptionError(
            f"The processes could not be joined ({summary(error)}). Outside a cluster that JAX "
            "knows, give --coordinator, --num-processes and --process-id."
        ) from error


@contextlib.contextmanager
def joined(options: dict[str, Any]) -> Iterator[None]:
    """Runs the block as one process of a cluster, if the flags ask for that.

    The cluster's flags are removed from `options`.
    """
    flags = [options.pop(name, None) for name in ("coordinator", "num_processes", "process_id")]
    timeout = check_number("--join-timeout", options.pop("join_timeout", _JOIN_SECONDS), 1, 1e6)
    explicit = None if flags == [None] * 3 else _explicit_settings(*flags)
    in_cluster = options.pop("distributed", False) or explicit is not None
    if in_cluster:
        _join(explicit, timeout)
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
