"""The entry point of the `specjax` command, with the settings that affect its whole process."""

import gc
import signal
import sys

from specjax.utils.imports import hide_torch_from_transformers


def program() -> int:
    hide_torch_from_transformers()

    # While modules load, Ctrl-C may end the process at once, since there is nothing to clean up.
    # The garbage collector is paused too: it would find nothing to free, and slow the start.
    handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
    gc.disable()
    from specjax.cli.main import main

    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGINT, handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that finished work is saved
    return main()


if __name__ == "__main__":
    sys.exit(program())
