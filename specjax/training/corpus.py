"""The target's answers and hidden states on disk, in shards. Only their lengths stay in memory.

A shard is a file for each kind of state, and one for its texts, which is written last. So a run
that wants other layers adds files, and keeps the answers. Texts that are still being written
are saved without states, which the next run reads again.
"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.hf_config import HFConfig
from specjax.checkpoints.tensors import open_safetensors, write_safetensors
from specjax.engine.inputs.chat import dates
from specjax.models.loading.load import fingerprint
from specjax.utils.errors import OptionError, show
from specjax.utils.files import write_json

FORMAT_VERSION = 2
_MANIFEST = "corpus.json"
STATE_TYPE = ml_dtypes.bfloat16


class Text(NamedTuple):
    """The states cover every token but the last."""

    key: int  # of its prompt
    tokens: np.ndarray
    scored: np.ndarray  # whether each token is the model's to write
    states: Mapping[str, np.ndarray]


def state_names(taps: Sequence[int]) -> list[str]:
    return ["final", *(f"layer-{tap}" for tap in taps)]


def corpus_date(folder: Path) -> str:
    """When the corpus was begun. Its prompts keep that date, which a chat template may print."""
    manifest = folder / _MANIFEST
    if not manifest.exists():
        return dates.now()
    return HFConfig.read(manifest).get("date", dates.written_at(manifest))


class Corpus:
    def __init__(self, folder: Path, target: Checkpoint, date: str | None = None) -> None:
        self.folder, manifest = folder, folder / _MANIFEST
        model = self.fingerprint = fingerprint(target)
        if not manifest.exists():
            values = {"format_version": FORMAT_VERSION, "model": target.name, "fingerprint": model}
            write_json(manifest, values | {"date": date or dates.now()})
        stated = HFConfig.read(manifest)
        stated.check_version(FORMAT_VERSION)
        if stated.get("fingerprint") != model:
            raise OptionError(
                f"{folder} holds the answers of another model, {show(stated.get('model'))}. "
                "Choose another folder."
            )
        self.lengths: list[np.ndarray] = []  # of each shard's texts
        self.keys: set[int] = set()
        self.scored_tokens, self.seconds = 0, 0.0  # the latter spent on making it
        while self._path(len(self.lengths), "texts").exists():
            self._index_next_shard()
        self._adopt_unfinished()

    def _adopt_unfinished(self) -> None:
        """What a killed run was writing becomes a shard, whose states are still to be read."""
        shard = len(self.lengths)
        for name in ("final", "layer-*"):  # of texts that were never stored
            for path in self.folder.glob(self._path(shard, name).name):
                path.unlink()
        if (path := self._path(shard, "unfinished")).exists():
            path.rename(self._path(shard, "texts"))
            self._index_next_shard()

    def _path(self, shard: int, name: str) -> Path:
        return self.folder / f"{shard:05}.{name}.safetensors"

    def _index_next_shard(self) -> None:
        with open_safetensors(self._path(len(self.lengths), "texts")) as file:
            self.lengths.append(file.get_tensor("lengths"))
            self.keys.update(file.get_tensor("keys").tolist())
            self.scored_tokens += int(file.get_tensor("scored").sum())
            self.seconds += float(file.get_tensor("seconds")[0])

    def add(self, texts: Sequence[Text], seconds: float) -> None:
        self.add_states(shard := len(self.lengths), [text.states for text in texts])
        self._write_texts("texts", texts, seconds)
        self._path(shard, "unfinished").unlink(missing_ok=True)
        self._index_next_shard()

    def hold_unfinished(self, texts: Sequence[Text], seconds: float) -> None:
        """Until the next shard is added, in case the run is killed."""
        self._write_texts("unfinished", texts, seconds)

    def _write_texts(self, name: str, texts: Sequence[Text], seconds: float) -> None:
        tensors = {
            "keys": np.array([text.key for text in texts], np.int64),
            "lengths": np.array([len(text.tokens) for text in texts], np.int32),
            "tokens": np.concatenate([text.tokens for text in texts]).astype(np.int32),
            "scored": np.concatenate([text.scored for text in texts]),
            "seconds": np.array([seconds]),
        }
        write_safetensors(self._path(len(self.lengths), name), tensors)

    def add_states(self, shard: int, states: Sequence[Mapping[str, np.ndarray]]) -> None:
        for name in states[0]:
            joined = np.concatenate([each[name] for each in states])
            write_safetensors(self._path(shard, name), {"states": joined})

    def lacking(self, shard: int, taps: Sequence[int]) -> list[str]:
        return [name for name in state_names(taps) if not self._path(shard, name).exists()]

    def texts(self, shard: int) -> Iterator[Text]:
        """Without their states."""
        return (self.read(shard, number, []) for number in range(len(self.lengths[shard])))

    def read(self, shard: int, number: int, names: Sequence[str]) -> Text:
        start, length = int(self.lengths[shard][:number].sum()), int(self.lengths[shard][number])
        with open_safetensors(self._path(shard, "texts")) as file:
            key = int(file.get_slice("keys")[number : number + 1][0])
            tokens, scored = (
                file.get_slice(n)[start : start + length] for n in ("tokens", "scored")
            )
        states, first = {}, start - number
        for name in names:
            with open_safetensors(self._path(shard, name)) as file:
                states[name] = file.get_slice("states")[first : first + length - 1]
        return Text(key, tokens, scored, states)

    def token_counts(self, shards: int, vocab_size: int) -> np.ndarray:
        """Of the scored tokens. The prompts' count a little, as answers often quote them."""
        counts = np.zeros(vocab_size)
        for shard in range(shards):
            with open_safetensors(self._path(shard, "texts")) as file:
                weights = np.where(file.get_tensor("scored"), 1, 0.1)
                counts += np.bincount(file.get_tensor("tokens"), weights, vocab_size)
        return counts
