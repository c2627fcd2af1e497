"""The command, in a process of its own."""

import gc
import signal
import sys

from specjax.utils.imports import hide_torch_from_transformers


def program() -> int:
    hide_torch_from_transformers()

    # Imports leave nothing to tidy after Ctrl-C, and nothing for the garbage collector.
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
