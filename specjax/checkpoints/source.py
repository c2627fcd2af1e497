"""The folder of a model or an adapter, on this machine or in the hub's cache."""

import hashlib
import os
from pathlib import Path
from typing import Any

from specjax.checkpoints import hub
from specjax.checkpoints.hf_config import HFConfig
from specjax.checkpoints.tensors import StoredTensor, list_safetensors
from specjax.checkpoints.torch_files import list_torch_tensors
from specjax.utils.errors import CheckpointError, OptionError, show, summary

# `digest` reads a file of up to 16 MB whole, and this many evenly spaced samples of a larger one.
_SAMPLES = 512
_SAMPLE_BYTES = 1 << 15


class CheckpointFolder:
    """Resolves a hub id or a path to a local folder, and downloads all but the weights.

    `title` names the argument in error messages. The hub is given only a short time to answer for
    an `optional` source.
    """

    def __init__(
        self, title: str, source: Any, revision: Any = None, optional: bool = False
    ) -> None:
        if not isinstance(source, str | os.PathLike) or not os.fspath(source):
            raise OptionError(f"{title} is a hub id or a folder, but got {show(source)}.")
        if not isinstance(revision, str | None):
            raise OptionError(
                f"revision must be a branch, tag or commit, but got {show(revision)}."
            )
        self.name: str = os.fspath(source)
        local = os.path.expanduser(self.name)
        self.on_hub = not os.path.isdir(local)
        if self.on_hub and os.path.isfile(local):
            raise CheckpointError(
                f"{show(self.name)} is a file. Give the folder of the config and the weights."
            )
        is_path = not isinstance(source, str) or self.name.startswith((".", "/", "~"))
        if self.on_hub and is_path:
            raise CheckpointError(f"The folder {show(self.name)} does not exist.")
        if self.on_hub:
            self.folder = hub.fetch_description(self.name, revision, optional)
        else:
            self.folder = Path(local)

    def fetch(self, file: str) -> bool:
        """Downloads a weight file. Returns False if the hub lacks it, or the source is local."""
        return self.on_hub and hub.fetch_weights(self.name, self.folder, file)

    def peek(self, file: str) -> list[str]:
        """The names of the tensors in a file that is not yet downloaded, if the hub can tell."""
        can_tell = self.on_hub and file.endswith(".safetensors")
        return hub.tensor_names(self.name, self.folder, file) if can_tell else []

    def list_tensors(self, file: str) -> dict[str, StoredTensor]:
        list_file = list_safetensors if file.endswith(".safetensors") else list_torch_tensors
        return list_file(self.folder / file)

    def stamp(self) -> list[Any]:
        """The size and times of each file that may be read: a cheap way to notice a change."""
        patterns = *hub.DESCRIPTIVE_FILES, "*.safetensors", "*.bin"
        paths = {path for pattern in patterns for path in self.folder.glob(pattern)}
        for index in self.folder.glob("*.index.json"):  # its shards may be in a subfolder
            shards = HFConfig.read(index).section("weight_map").values.values()
            paths |= {self.folder / shard for shard in set(map(str, shards))}
        stats = {path: path.stat() for path in sorted(paths) if os.path.exists(path)}
        # ctime reveals a file that was replaced by a copy with the same mtime.
        return [
            (path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats.items()
        ]

    def digest(self, weights: list[str]) -> str:
        """A hash of the files `weights`, and of the config and tokenizer files."""
        described = {
            path for pattern in hub.DESCRIPTIVE_FILES for path in self.folder.glob(pattern)
        }
        digest = hashlib.sha256()
        try:
            for path in [*sorted(described), *(self.folder / file for file in weights)]:
                size = path.stat().st_size
                digest.update(f"{path.name} {size}".encode())
                with path.open("rb") as file:
                    for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                        file.seek(start)
                        digest.update(file.read(_SAMPLE_BYTES))
        except OSError as error:
            raise CheckpointError(
                f"{show(self.name)} cannot be read ({summary(error)})."
            ) from error
        return digest.hexdigest()
