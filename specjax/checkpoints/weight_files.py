"""Finds the files that hold a checkpoint's weights, and which of them holds each tensor."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from specjax.checkpoints.hf_config import HFConfig
from specjax.checkpoints.source import CheckpointFolder
from specjax.checkpoints.tensors import Tensors
from specjax.utils.errors import CheckpointError, show

_INDEX = ".index.json"


@dataclass(frozen=True)
class WeightFiles:
    source: CheckpointFolder
    names: list[str]
    weight_map: dict[str, str] = field(default_factory=dict)  # the index's file for each tensor

    @property
    def present(self) -> list[str]:
        return [name for name in self.names if (self.source.folder / name).exists()]

    def list_tensors(self) -> Tensors:
        """The tensors of all files. If several files hold one, the index says which is used."""
        copies: dict[str, Tensors] = defaultdict(dict)
        for file in self.names:
            for name, tensor in self.source.list_tensors(file).items():
                copies[name][file] = tensor
        tensors = {}
        for name, by_file in copies.items():
            first, *others = by_file
            chosen = self.weight_map.get(name, "") if others else first
            if chosen not in by_file:
                raise CheckpointError(
                    f"The tensor {show(name)} is in both {self.source.folder / first} and "
                    f"{others[0]}, and the index names neither for it. Keep the shards of one "
                    "checkpoint only."
                )
            tensors[name] = by_file[chosen]
        return tensors

    def of_the_model(self) -> list[str]:
        """The files that the model's answers depend on.

        MTP modules that were added in files beside a whole `model.safetensors` change no answer, so
        they are left out.
        """
        whole = "model.safetensors"
        overlaid = [name for name, file in self.weight_map.items() if file != whole]
        if whole in self.names and all("mtp" in name for name in overlaid):
            return [whole]
        return self.names


def find_weight_files(
    source: CheckpointFolder,
    formats: tuple[str, ...],
    check_names: Callable[[Iterable[str]], None] | None = None,
) -> WeightFiles:
    """Chooses among `formats`, which name single files or indexes in order of preference.

    A format that is already on disk is preferred to a download, so that a second start needs no
    network. Before a download, `check_names` gets the names of the tensors.
    """
    candidates = _candidates(source, formats)
    for files in candidates:
        if files.present == files.names:
            return files
    for files in candidates:
        if check_names:
            check_names(files.weight_map or source.peek(files.names[0]))
        for name in files.names:
            source.fetch(name)
        if files.present == files.names:
            return files
    if indexed := [files for files in candidates if files.weight_map]:
        # The most complete format is returned, so that reading it names a shard that is missing.
        return max(indexed, key=lambda files: len(files.present))
    raise CheckpointError(
        f"{show(source.name)} has no weights. They must be in one of {', '.join(formats)}."
    )


def _candidates(source: CheckpointFolder, formats: tuple[str, ...]) -> list[WeightFiles]:
    found: dict[str, WeightFiles] = {}
    for name in formats:
        if not name.endswith(_INDEX):
            found[name] = WeightFiles(source, [name])
        elif (source.folder / name).exists():
            shards = _read_index(source, name)
            found[name] = shards
            single = name.removesuffix(_INDEX)
            # The single file is no candidate if it is one of the shards, or only shards are here.
            if single in shards.names or (shards.present and not found[single].present):
                del found[single]
    return list(found.values())


def _read_index(source: CheckpointFolder, name: str) -> WeightFiles:
    index = HFConfig.read(source.folder / name)
    weight_map = dict(index.section("weight_map").values)
    if not weight_map or not all(map(_is_inside_folder, weight_map.values())):
        index.refuse("weight_map", "a map from tensors to files in the same folder")
    return WeightFiles(source, sorted(set(weight_map.values())), weight_map)


def _is_inside_folder(name: object) -> bool:
    if not isinstance(name, str) or not name.isprintable() or len(name) > 200:
        return False
    path = PurePosixPath(name)
    return not path.is_absolute() and ".." not in path.parts
