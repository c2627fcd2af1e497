"""Refuses to run in a process that was forked after JAX had started, where it would hang."""

import os

from jax._src.xla_bridge import backends_are_initialized  # JAX has no public way to ask

from specjax.core.errors import SpecjaxError

_had_started = False  # at this process's latest fork
_is_stranded = False


def _before_fork() -> None:
    global _had_started
    _had_started = backends_are_initialized()


def _in_child() -> None:
    global _is_stranded
    _is_stranded = _had_started


os.register_at_fork(before=_before_fork, after_in_child=_in_child)


def refuse_forked_child() -> None:
    if _is_stranded:
        raise SpecjaxError(
            "This process was forked after JAX had started, and lacks JAX's threads, so it would "
            "hang. Start workers with multiprocessing.get_context('spawn'), or give all prompts "
            "to one engine, which batches them."
        )
