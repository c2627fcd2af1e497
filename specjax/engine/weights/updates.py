"""Checks new weights, and finds the arrays of the target and the drafter that they change."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from specjax.checkpoints.arrays import tensor_of
from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.hf_config import HFConfig
from specjax.checkpoints.regrouping import language_model
from specjax.checkpoints.tensors import EMBEDDING, HEAD, Origin, StoredTensor, Tensors
from specjax.core.arrays import library_of
from specjax.decode.state import Models
from specjax.models.loading.load import abstract_model
from specjax.models.loading.placements import Placement
from specjax.models.registry import family_of
from specjax.models.target import Target
from specjax.ops.api import Platform
from specjax.utils.errors import CheckpointError, OptionError, show, show_some

_UNCHANGED = "The old weights are unchanged."


class Update(NamedTuple):
    placement: Placement
    indices: list[int]  # of its arrays, among the leaves of the models
    tensors: Tensors  # its parts that change


class UpdateReader:
    """It holds no weight, and not the checkpoint either, which would keep the old ones alive."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        models: Models,
        earlier_stages: Sequence[Target],
        platform: Platform,
    ) -> None:
        self._folder = checkpoint.folder
        self._config = checkpoint.config
        self._shapes = checkpoint.stored_shapes
        self._has_adapter = checkpoint.adapter is not None
        self._device = None if platform.kernels.packs_on_host else platform.device

        leaves = jax.tree.leaves((earlier_stages, models))
        index_of = {id(leaf): index for index, leaf in enumerate(leaves)}
        self._target_size = len(jax.tree.leaves((earlier_stages, models.target)))
        self._placements: list[Placement] = list(checkpoint.placements)
        # Those whose arrays the models hold, with the indices of the arrays.
        self._placed: list[tuple[Placement, list[int]]] = []
        for placement in self._placements:
            indices = [index_of.get(id(array()), -1) for array in placement.arrays]
            if -1 not in indices:
                self._placed.append((placement, indices))

    def read(self, weights: Any) -> tuple[list[str], list[Update]]:
        """Returns the names that were given, and the updates of this host's arrays.

        Only shapes and types are read, except those of a tied matrix that is given twice.
        """
        uses: dict[str, list[tuple[int, str, Origin]]] = defaultdict(list)
        for number, (placement, _) in enumerate(self._placed):
            for part, origin in self._origins(placement).items():
                uses[origin.name].append((number, part, origin))

        is_folder = isinstance(weights, str | os.PathLike)
        named = self._read_folder(weights) if is_folder else _as_mapping(weights)
        names = sorted(named)
        given = named if is_folder else self._read_arrays(named)
        if HEAD not in abstract_model(self._config)[1].shapes:
            holds_table = EMBEDDING in uses or HEAD in uses  # in a pipeline, only some hosts do
            given = _with_one_table(given, set(uses if holds_table else self._shapes))
        others = {name: given.pop(name) for name in given.keys() - self._shapes.keys()}
        changes = self._read_other_layout(others, set(uses))
        self._check(given, set(uses))
        for name, tensor in given.items():
            for number, part, origin in uses.get(name, ()):
                changes[number][part] = origin.applied_to(tensor)
        if is_folder:
            self._check_whole(changes)
        # In the model's order, which all hosts share.
        updates = [Update(*self._placed[number], changes[number]) for number in sorted(changes)]
        for update in updates:
            update.placement.check(update.tensors)
        return names, updates

    def _origins(self, placement: Placement) -> dict[str, Origin]:
        """Of those parts that come from the target's checkpoint."""
        return {
            part: tensor.origin
            for part, tensor in placement.tensors.items()
            if tensor.origin and tensor.origin.folder == self._folder
        }

    def _read_arrays(self, weights: dict[str, Any]) -> Tensors:
        # A checkpoint also has tensors that no model reads, and some of them are no floats.
        unread = self._shapes.keys() - self._names_in(self._placements) - {EMBEDDING, HEAD}
        return {
            name: tensor_of(name, array, self._device)
            for name, array in language_model(weights).items()
            if name not in unread
        }

    def _read_folder(self, folder: str | os.PathLike[str]) -> Tensors:
        if not os.path.isdir(os.path.expanduser(folder)):
            raise CheckpointError(f"{show(os.fspath(folder))} is not a folder. {_UNCHANGED}")
        checkpoint = Checkpoint(folder)
        config = checkpoint.config
        # An adapter may have grown the vocabulary, and the shapes are compared later.
        if vocab_size := self._config.get("vocab_size"):
            config = config.with_values(vocab_size=vocab_size)
        if _structure(config) != _structure(self._config):
            raise CheckpointError(
                f"The config of {show(checkpoint.name)} describes another model than the engine's. "
                f"Start a new engine for it. {_UNCHANGED}"
            )
        return dict(checkpoint.tensors)

    def _read_other_layout(self, given: Tensors, used: set[str]) -> dict[int, Tensors]:
        """Finds tensors that the family also reads, as transformers' stacks of experts.

        An adapter knows only the checkpoint's own names, so it could not be merged into these.
        """
        changes: dict[int, Tensors] = defaultdict(dict)
        if not given:
            return changes
        places = {}
        if not self._has_adapter:
            places = {part: n for n, each in self._of_target().items() for part in each.parts}
            _, given = family_of(self._config).regroup(self._config, given)
            on_other_hosts = abstract_model(self._config)[1].shapes.keys() - places.keys()
            given = {part: given[part] for part in given if part not in on_other_hosts}
        if unknown := given.keys() - places.keys():
            raise CheckpointError(
                f"The model's checkpoint has no tensors named {show_some(unknown)}. Its names are "
                f"such as {show_some(used, limit=2)}. {_UNCHANGED}"
            )
        for part, tensor in given.items():
            placement, _ = self._placed[places[part]]
            _check_shape(part, tensor, placement.weights.tensors[part].shape)
            changes[places[part]][part] = tensor
        return changes

    def _check(self, given: Tensors, used: set[str]) -> None:
        for name, tensor in given.items():
            _check_shape(name, tensor, self._shapes[name])
        if derived := (given.keys() & self._names_in(self._placements)) - used:
            raise CheckpointError(
                f"The model's family holds only values that it computed from {show_some(derived)}, "
                f"so they cannot be updated. {_UNCHANGED}"
            )

    def _check_whole(self, changes: dict[int, Tensors]) -> None:
        """A trainer may leave out the drafter that the target ships with."""
        missing = {
            origin.name
            for number, placement in self._of_target().items()
            for part, origin in self._origins(placement).items()
            if part not in changes.get(number, ())
        }
        if missing:
            raise CheckpointError(f"The folder lacks {show_some(missing)}. {_UNCHANGED}")

    def _of_target(self) -> dict[int, Placement]:
        return {
            number: placement
            for number, (placement, indices) in enumerate(self._placed)
            if indices[0] < self._target_size
        }

    def _names_in(self, placements: Iterable[Placement]) -> set[str]:
        return {origin.name for each in placements for origin in self._origins(each).values()}


def _as_mapping(weights: Any) -> dict[str, Any]:
    with contextlib.suppress(TypeError, ValueError):
        weights = dict(weights)  # which may be pairs, as PyTorch's named_parameters gives
    if not isinstance(weights, dict) or not all(isinstance(key, str) for key in weights):
        raise OptionError(
            "update_weights takes a folder, or a mapping from the checkpoint's names to "
            f"arrays, but got {show(weights)}."
        )
    return weights


def _check_shape(name: str, tensor: StoredTensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise CheckpointError(
            f"{show(name)} has shape {tensor.shape}, but in the model it has {shape}. {_UNCHANGED}"
        )


def _structure(config: HFConfig) -> Any:
    """All that a model takes from its config, however the config spells it."""
    return jax.tree.structure(abstract_model(config)[0])


def _with_one_table(given: Tensors, used: set[str]) -> Tensors:
    """A tied embedding and head may come under either name, or both."""
    names = {EMBEDDING, HEAD}
    if len(names & used) != 1:
        return given
    (held,) = names & used
    (other,) = names - used
    if other not in given:
        return given
    given = dict(given)
    second = given.pop(other)
    first = given.setdefault(held, second)
    if first is not second:
        tables = first.view(), second.view()
        if not library_of(*tables).array_equal(
            *(each.astype(np.float32) for each in tables), equal_nan=True
        ):
            raise CheckpointError(
                f"The model ties {show(EMBEDDING)} to {show(HEAD)}, but their new values differ. "
                f"{_UNCHANGED}"
            )
    return given
