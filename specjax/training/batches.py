"""Packs a corpus into lessons. Their order depends only on the seed, so a run can resume."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from specjax.drafters.lesson import NO_TEXT, Lesson
from specjax.training.corpus import Corpus, Text, state_names
from specjax.utils.errors import PromptError

_HELD_OUT_EVERY, _MOST_HELD_OUT = 20, 64
_PACKED_TOGETHER = 256

Row = list[int]  # the numbers of the texts that share a sequence


def pack(lengths: np.ndarray, texts: np.ndarray, room: int) -> list[Row]:
    """Longest first, each into the first sequence with room."""
    rows: list[Row] = []
    left = np.full(len(texts), room)
    for text in sorted(texts.tolist(), key=lambda text: -lengths[text]):
        row = int(np.argmax(left >= lengths[text]))
        rows += [[]] * (row == len(rows))
        rows[row].append(text)
        left[row] -= lengths[text]
    return rows


def make_lesson(
    rows: Sequence[Sequence[Text]], names: Sequence[str], shape: tuple[int, int]
) -> Lesson:
    """`names` are those of the final state and the taps. A text that is too long is cut."""
    tokens, following, positions = np.zeros((3, *shape), np.int32)
    scored, texts = np.zeros(shape, bool), np.full(shape, NO_TEXT, np.int32)
    sample = rows[0][0].states[names[0]]
    states = np.zeros((len(names), *shape, sample.shape[-1]), sample.dtype)
    for row, members in enumerate(rows):
        start = 0
        for number, text in enumerate(members):
            count = min(len(text.tokens) - 1, shape[1])
            place = row, slice(start, start := start + count)
            tokens[place], following[place] = text.tokens[:count], text.tokens[1 : count + 1]
            scored[place] = text.scored[1 : count + 1]
            positions[place], texts[place] = np.arange(count), number
            for array, name in zip(states, names, strict=True):
                array[place] = text.states[name][:count]
    arrays: Any = tokens, following, scored, positions, texts, states[0], tuple(states[1:])
    return Lesson(*arrays)


class Batches:
    def __init__(
        self, corpus: Corpus, shards: int, taps: Sequence[int], shape: tuple[int, int], seed: int
    ) -> None:
        self._corpus, self._names, self._shape, self._seed = corpus, state_names(taps), shape, seed
        self._firsts = np.cumsum([0, *map(len, corpus.lengths[:shards])])
        if (count := self._firsts[-1]) < 2:
            raise PromptError(
                "Training needs at least two texts, as one is held out. Give more prompts."
            )
        self._lengths = np.minimum(np.concatenate(corpus.lengths[:shards]) - 1, shape[1])
        self._held_out = np.arange(0, count, max(_HELD_OUT_EVERY, count // _MOST_HELD_OUT))
        self._trained = np.setdiff1d(np.arange(count), self._held_out)
        self.steps_per_epoch = sum(1 for _ in self._epoch(0)) / shape[0]

    def _epoch(self, number: int) -> Iterator[Row]:
        random = np.random.default_rng([self._seed, number])
        order = random.permutation(self._trained)
        for start in range(0, len(order), _PACKED_TOGETHER):
            rows = pack(self._lengths, order[start : start + _PACKED_TOGETHER], self._shape[1])
            yield from (rows[index] for index in random.permutation(len(rows)))

    def training(self, first_step: int) -> Iterator[Lesson]:
        rows = itertools.chain.from_iterable(map(self._epoch, itertools.count()))
        return self._lessons(itertools.islice(rows, first_step * self._shape[0], None))

    def held_out(self) -> Iterator[Lesson]:
        return self._lessons(iter(pack(self._lengths, self._held_out, self._shape[1])))

    def _lessons(self, rows: Iterator[Row]) -> Iterator[Lesson]:
        while batch := list(itertools.islice(rows, self._shape[0])):
            yield make_lesson(
                [list(map(self._read, row)) for row in batch], self._names, self._shape
            )

    def _read(self, text: int) -> Text:
        shard = int(np.searchsorted(self._firsts, text, side="right")) - 1
        return self._corpus.read(shard, text - int(self._firsts[shard]), self._names)
