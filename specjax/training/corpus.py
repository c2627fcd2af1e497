"""The training data on disk: the target's answers and hidden states, in shards.

A shard has one file for each kind of hidden state, and one for its texts, which is written last. So
a run that taps other layers adds files, and keeps the answers.

Texts that are still being generated are saved without hidden states. If the run is killed, the next
one computes those with a prefill.
"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.hf_config import HFConfig
from specjax.checkpoints.tensors import open_safetensors, write_safetensors
from specjax.engine.inputs.chat import dates
from specjax.models.loading.load import fingerprint
from specjax.utils.errors import OptionError, show
from specjax.utils.files import as_stored, write_json

FORMAT_VERSION = 2
_MANIFEST = "corpus.json"
STATE_TYPE = ml_dtypes.bfloat16


class Text(NamedTuple):
    """One text of the corpus. It has hidden states for every token but the last."""

    key: int  # of its assignment
    tokens: np.ndarray
    scored: np.ndarray  # the loss mask: whether each token is part of an answer
    states: Mapping[str, np.ndarray]


def state_names(taps: Sequence[int]) -> list[str]:
    return ["final", *(f"layer-{tap}" for tap in taps)]


def corpus_date(folder: Path) -> str:
    """Returns the date on which the corpus was begun.

    A chat template may print the date, so a resumed run must use this one to get the same prompts.
    """
    manifest = folder / _MANIFEST
    if not manifest.exists():
        return dates.now()
    return HFConfig.read(manifest).get("date", dates.written_at(manifest))


class Corpus:
    """A folder of shards. Only the texts' lengths and keys stay in memory."""

    def __init__(self, folder: Path, target: Checkpoint, date: str | None = None) -> None:
        self.folder = folder
        self.fingerprint = fingerprint(target)
        manifest = folder / _MANIFEST
        if not manifest.exists():
            values = {
                "format_version": FORMAT_VERSION,
                "model": target.name,
                "fingerprint": self.fingerprint,
                "date": date or dates.now(),
            }
            write_json(manifest, values)
        stated = HFConfig.read(manifest)
        stated.check_version(FORMAT_VERSION)
        if stated.get("fingerprint") != self.fingerprint:
            raise OptionError(
                f"{folder} holds the answers of another model, {show(stated.get('model'))}. "
                "Choose another folder."
            )
        self.lengths: list[np.ndarray] = []  # of each shard's texts
        self.keys: set[int] = set()
        self.scored_tokens = 0
        self.seconds = 0.0  # spent on generating the corpus, by all runs
        while self._path(len(self.lengths), "texts").exists():
            self._index_next_shard()
        self._adopt_unfinished()

    def keep_sampling(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the sampling options of the run that began the corpus, which may be this one.

        A later run may give no others, since it would train on the answers that are there.
        """
        manifest = self.folder / _MANIFEST
        stated = HFConfig.read(manifest)
        if not self.lengths:
            write_json(manifest, {**stated.values, "sampling": as_stored(given)})
            return dict(given)
        kept = stated.get("sampling")
        if kept is None:  # version 1 did not record them
            return dict(given)
        for name, value in as_stored(given).items():
            if kept.get(name) != value:
                earlier = show(kept[name]) if name in kept else "the default"
                raise OptionError(
                    f"The answers in {self.folder} were made with {name} at {earlier}, not "
                    f"{show(value)}. Leave it out, or choose another data folder."
                )
        return dict(kept)

    def _adopt_unfinished(self) -> None:
        """Turns a killed run's unfinished texts into a shard, which still lacks hidden states."""
        shard = len(self.lengths)
        for name in ("final", "layer-*"):  # hidden states whose texts were never written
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
        """Adds a shard, which took `seconds` to generate."""
        shard = len(self.lengths)
        self.add_states(shard, [text.states for text in texts])
        self._write_texts("texts", texts, seconds)
        self._path(shard, "unfinished").unlink(missing_ok=True)
        self._index_next_shard()

    def hold_unfinished(self, texts: Sequence[Text], seconds: float) -> None:
        """Saves texts that are still being generated, until the next shard is added."""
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
        """Returns the names of the hidden states that the shard does not have yet."""
        return [name for name in state_names(taps) if not self._path(shard, name).exists()]

    def texts(self, shard: int) -> Iterator[Text]:
        """Reads the shard's texts, without their hidden states."""
        return (self.read(shard, number, []) for number in range(len(self.lengths[shard])))

    def read(self, shard: int, number: int, names: Sequence[str]) -> Text:
        """Reads one text of a shard, with the hidden states `names`."""
        start = int(self.lengths[shard][:number].sum())
        length = int(self.lengths[shard][number])
        with open_safetensors(self._path(shard, "texts")) as file:
            key = int(file.get_slice("keys")[number : number + 1][0])
            tokens = file.get_slice("tokens")[start : start + length]
            scored = file.get_slice("scored")[start : start + length]
        first = start - number  # each earlier text has one hidden state fewer than tokens
        states = {}
        for name in names:
            with open_safetensors(self._path(shard, name)) as file:
                states[name] = file.get_slice("states")[first : first + length - 1]
        return Text(key, tokens, scored, states)

    def token_counts(self, shards: int, vocab_size: int) -> np.ndarray:
        """Counts each token. One in a prompt counts a little, since answers often quote prompts."""
        counts = np.zeros(vocab_size)
        for shard in range(shards):
            with open_safetensors(self._path(shard, "texts")) as file:
                weights = np.where(file.get_tensor("scored"), 1, 0.1)
                counts += np.bincount(file.get_tensor("tokens"), weights, vocab_size)
        return counts
