"""Refuses to run in a process that was forked after JAX had started, where it would hang.

`import specjax` imports this file, so that it sees every later fork. It must stay quick to import.
"""

import os
import sys

_had_started = False  # at this process's latest fork
_forked_after_start = False


def _before_fork() -> None:
    global _had_started
    bridge = sys.modules.get("jax._src.xla_bridge")  # JAX has no public way to ask
    _had_started = bridge is not None and bridge.backends_are_initialized()


def _in_child() -> None:
    global _forked_after_start
    _forked_after_start = _had_started


if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)


def refuse_forked_child() -> None:
    if _forked_after_start:
        from specjax.utils.errors import SpecjaxError  # which imports NumPy

        raise SpecjaxError(
            "This process was forked after JAX had started, and lacks JAX's threads, so it would "
            "hang. Start workers with multiprocessing.get_context('spawn'), or give all prompts "
            "to one engine, which batches them."
        )
