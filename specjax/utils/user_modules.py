"""Imports the module of a class that an option names as `module:Class`."""

import importlib
import os
import sys
from types import ModuleType

from specjax.utils.errors import OptionError, show, summary


def import_user_module(module: str) -> ModuleType:
    folder = os.getcwd()
    sys.path.append(folder)  # an installed command does not have the current folder on its path
    try:
        return importlib.import_module(module)
    except ImportError as error:
        advice = "Run from the folder that holds it, or add that to PYTHONPATH"
        if module.endswith(".py"):
            advice = "Name it without '.py'"
        raise OptionError(
            f"The module {show(module)} cannot be imported ({summary(error)}). {advice}."
        ) from error
    finally:
        # The import may have changed the path, so the entry is looked for from the end.
        from_end = sys.path[::-1].index(folder)
        del sys.path[-1 - from_end]
