"""Refuses to run in a process that was forked after JAX had started, where JAX would hang.

`import specjax` imports this module, so that its hooks see every later fork. It must stay quick to
import.
"""

import os
import sys

_jax_started_before_fork = False  # as of this process's latest fork
_forked_after_start = False


def _before_fork() -> None:
    global _jax_started_before_fork
    bridge = sys.modules.get("jax._src.xla_bridge")  # JAX has no public way to ask
    _jax_started_before_fork = bridge is not None and bridge.backends_are_initialized()


def _in_child() -> None:
    global _forked_after_start
    _forked_after_start = _jax_started_before_fork


if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)


def refuse_forked_child() -> None:
    if _forked_after_start:
        from specjax.utils.errors import SpecjaxError  # not at the top, since it imports NumPy

        raise SpecjaxError(
            "This process was forked after JAX had started, and lacks JAX's threads, so it would "
            "hang. Start workers with multiprocessing.get_context('spawn'), or give all prompts "
            "to one engine, which batches them."
        )
