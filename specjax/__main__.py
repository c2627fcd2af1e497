"""The entry point of the `specjax` command, with the settings that affect its whole process."""

import gc
import signal
import sys

from specjax.utils.imports import hide_torch_from_transformers

# Loading makes many lasting objects, which Python would search after every 700.
_OBJECTS_PER_COLLECTION = 50_000


def program() -> int:
    hide_torch_from_transformers()

    # While modules load, Ctrl-C may end the process at once, since there is nothing to clean up.
    # The garbage collector is paused too: it would find nothing to free, and slow the start.
    handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
    gc.disable()
    from specjax.cli.main import build_parser, run

    arguments = build_parser().parse_args()  # which imports the command's modules
    gc.freeze()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    gc.enable()
    signal.signal(signal.SIGINT, handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that finished work is saved
    status = run(arguments)
    gc.freeze()  # or Python would look for garbage among all objects, just before it exits
    return status


if __name__ == "__main__":
    sys.exit(program())
