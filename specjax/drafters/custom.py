"""Finds a user's own drafter class by `module:Class`, and loads its trained weights.

A checkpoint only names its class. Loading one never causes an import, since that would run code.
"""

import os
import re
import sys
from collections.abc import Mapping
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
from jax.tree_util import PyTreeDef

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.drafters.protocol import Drafter
from specjax.models.loading.build import check_shapes
from specjax.models.loading.load import abstract_model
from specjax.models.loading.precision import Precision
from specjax.ops.api import Platform
from specjax.utils.errors import CheckpointError, OptionError, show, summary
from specjax.utils.user_modules import import_user_module

FORMAT_VERSION = 1
CLASS_KEY = "specjax_drafter"
_NAME = re.compile(r"(?P<module>[^\W\d][\w.]*):(?P<class>[^\W\d]\w*)(@(?P<weights>.+))?")


def names_a_class(source: object) -> bool:
    return isinstance(source, str) and bool(_NAME.fullmatch(source)) and not os.path.exists(source)


def make(name: str, target: Checkpoint, options: Mapping[str, Any]) -> Drafter:
    """Builds the drafter `module:Class`, or the trained one `module:Class@FOLDER`."""
    found = _NAME.fullmatch(name)
    assert found
    drafter_class = getattr(import_user_module(found["module"]), found["class"], None)
    if not is_drafter_class(drafter_class):
        raise OptionError(f"{show(name)} does not name a subclass of specjax.Drafter.")
    if found["weights"]:
        return _restore(drafter_class, Checkpoint(found["weights"]), target, options)
    return build(drafter_class, target, options)


def is_drafter_class(value: object) -> TypeGuard[type[Drafter]]:
    return isinstance(value, type) and issubclass(value, Drafter)


def build(drafter_class: type[Drafter], target: Checkpoint, options: Mapping[str, Any]) -> Drafter:
    try:
        return drafter_class.for_target(abstract_model(target.config)[0], **options)
    except TypeError as error:
        raise OptionError(
            f"{drafter_class.__name__}.for_target(target, **{show(dict(options))}) failed "
            f"({summary(error)}). Give the options that it needs, or define that class method."
        ) from error


def named_arrays(drafter: Drafter) -> tuple[dict[str, Any], PyTreeDef]:
    """Flattens the drafter. Each array is named by its attribute path, as in a checkpoint."""
    leaves, structure = jax.tree.flatten_with_path(drafter)
    arrays = {}
    for path, leaf in leaves:
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        arrays[name.removesuffix(".value")] = leaf
    return arrays, structure


def is_saved(checkpoint: Checkpoint) -> bool:
    return checkpoint.config.get(CLASS_KEY) is not None


def load(
    draft: Checkpoint, target: Checkpoint, platform: Platform, precision: Precision, /
) -> Drafter:
    """Loads a checkpoint whose class the program has already imported."""
    module, _, name = str(draft.config.get(CLASS_KEY)).partition(":")
    drafter_class = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if not is_drafter_class(drafter_class):
        raise CheckpointError(
            f"{show(draft.name)} holds weights for the class {show(f'{module}:{name}')}. Import "
            f"that first, or give the drafter as {show(f'{module}:{name}@{draft.name}')}."
        )
    return _restore(drafter_class, draft, target, {})


def _restore(
    drafter_class: type[Drafter], draft: Checkpoint, target: Checkpoint, options: Mapping[str, Any]
) -> Drafter:
    if not is_saved(draft):
        raise CheckpointError(f"{show(draft.name)} is not a class that `specjax train` saved.")
    draft.config.check_version(FORMAT_VERSION)
    saved_options = draft.config.section("options").values
    untrained = build(drafter_class, target, {**saved_options, **options})
    arrays, structure = named_arrays(untrained)
    check_shapes(draft, draft.tensors, {name: jnp.shape(array) for name, array in arrays.items()})
    stored = [
        jnp.asarray(draft.tensors[name].read(), jnp.result_type(array))
        for name, array in arrays.items()
    ]
    return jax.tree.unflatten(structure, stored)
