"""Speculative decoding in JAX: the target model's own text, sooner."""

import importlib
from typing import TYPE_CHECKING, Any

# Imported at once, since it has to observe every fork of this process.
from specjax.utils import forks as _forks  # noqa: F401
from specjax.utils.version import __version__ as __version__

if TYPE_CHECKING:
    from specjax.core.tree_shape import DynamicTree as DynamicTree
    from specjax.drafters.choice import Draft as Draft
    from specjax.drafters.protocol import Drafter as Drafter
    from specjax.engine.convenience import generate as generate
    from specjax.engine.engine import Engine as Engine
    from specjax.engine.inputs.prompts import Request as Request
    from specjax.engine.outputs.results import Piece as Piece
    from specjax.engine.outputs.results import Result as Result
    from specjax.engine.scoring import Score as Score
    from specjax.jobs.batch.run import batch as batch
    from specjax.jobs.bench.run import bench as bench
    from specjax.jobs.compile.run import compile as compile
    from specjax.jobs.doctor import doctor as doctor
    from specjax.jobs.extract import extract as extract
    from specjax.models.registry import register_family as register_family
    from specjax.rules.protocol import Rule as Rule
    from specjax.training.run import train as train
    from specjax.utils.errors import SpecjaxError as SpecjaxError

# The module of each public name. They are imported on first use, so that the command line can set
# up its process before JAX loads.
_MODULES = {
    "SpecjaxError": "utils.errors",
    "DynamicTree": "core.tree_shape",
    "Drafter": "drafters.protocol",
    "Draft": "drafters.choice",
    "Rule": "rules.protocol",
    "register_family": "models.registry",
    "generate": "engine.convenience",
    "Engine": "engine.engine",
    "Request": "engine.inputs.prompts",
    "Piece": "engine.outputs.results",
    "Result": "engine.outputs.results",
    "Score": "engine.scoring",
    "batch": "jobs.batch.run",
    "bench": "jobs.bench.run",
    "compile": "jobs.compile.run",
    "doctor": "jobs.doctor",
    "extract": "jobs.extract",
    "train": "training.run",
}
_PACKAGES = "drafters", "models", "rules", "testing"

__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"specjax.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module 'specjax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"specjax.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*_MODULES, *_PACKAGES, "__version__"})
