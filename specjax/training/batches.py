"""Packs a corpus into training batches. Their order depends only on the seed, so runs resume."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from specjax.drafters.lesson import NO_TEXT, Lesson
from specjax.training.corpus import Corpus, Text, state_names
from specjax.utils.errors import PromptError

_HELD_OUT_EVERY = 20  # one text in this many is held out
_MOST_HELD_OUT = 64  # roughly: a large corpus holds out fewer
_PACKED_TOGETHER = 256  # how many texts are sorted and packed at a time

Packed = list[int]  # the numbers of the texts that share a sequence


def pack(lengths: np.ndarray, texts: np.ndarray, room: int) -> list[Packed]:
    """Packs `texts` into sequences of `room` tokens, by first-fit decreasing."""
    sequences: list[Packed] = []
    room_left = np.full(len(texts), room)
    for text in sorted(texts.tolist(), key=lambda text: -lengths[text]):
        index = int(np.argmax(room_left >= lengths[text]))
        if index == len(sequences):
            sequences.append([])
        sequences[index].append(text)
        room_left[index] -= lengths[text]
    return sequences


def make_lesson(
    sequences: Sequence[Sequence[Text]], names: Sequence[str], shape: tuple[int, int]
) -> Lesson:
    """Builds a batch from the texts of each sequence. A text that is too long is truncated.

    `names` are those of the final hidden state and then the taps.
    """
    tokens, following, positions = np.zeros((3, *shape), np.int32)
    scored = np.zeros(shape, bool)
    texts = np.full(shape, NO_TEXT, np.int32)
    sample = sequences[0][0].states[names[0]]
    states = np.zeros((len(names), *shape, sample.shape[-1]), sample.dtype)
    for index, members in enumerate(sequences):
        start = 0
        for number, text in enumerate(members):
            count = min(len(text.tokens) - 1, shape[1])
            place = index, slice(start, start + count)
            tokens[place] = text.tokens[:count]
            following[place] = text.tokens[1 : count + 1]
            scored[place] = text.scored[1 : count + 1]
            positions[place] = np.arange(count)
            texts[place] = number
            for array, name in zip(states, names, strict=True):
                array[place] = text.states[name][:count]
            start += count
    on_host: dict[str, Any] = {
        "tokens": tokens,
        "following": following,
        "scored": scored,
        "positions": positions,
        "texts": texts,
        "final": states[0],
        "taps": tuple(states[1:]),
    }
    return Lesson(**on_host)


class Batches:
    """The training and held-out batches of a corpus's first `shards` shards."""

    def __init__(
        self, corpus: Corpus, shards: int, taps: Sequence[int], shape: tuple[int, int], seed: int
    ) -> None:
        self._corpus = corpus
        self._names = state_names(taps)
        self._shape = shape
        self._seed = seed
        # The number of each shard's first text.
        self._firsts = np.cumsum([0, *map(len, corpus.lengths[:shards])])
        count = self._firsts[-1]
        if count < 2:
            raise PromptError(
                "Training needs at least two texts, as one is held out. Give more prompts."
            )
        texts = itertools.chain.from_iterable(map(corpus.texts, range(shards)))
        if not any(text.scored[: shape[1] + 1].any() for text in texts):
            raise PromptError(
                f"No answer in {corpus.folder} begins within sequence_length={shape[1]}. Raise it."
            )
        self._lengths = np.minimum(np.concatenate(corpus.lengths[:shards]) - 1, shape[1])
        self._held_out = np.arange(0, count, max(_HELD_OUT_EVERY, count // _MOST_HELD_OUT))
        self._trained = np.setdiff1d(np.arange(count), self._held_out)
        self.steps_per_epoch = sum(1 for _ in self._epoch(0)) / shape[0]

    def _epoch(self, number: int) -> Iterator[Packed]:
        random = np.random.default_rng([self._seed, number])
        order = random.permutation(self._trained)
        for start in range(0, len(order), _PACKED_TOGETHER):
            sequences = pack(self._lengths, order[start : start + _PACKED_TOGETHER], self._shape[1])
            yield from (sequences[index] for index in random.permutation(len(sequences)))

    def training(self, first_step: int) -> Iterator[Lesson]:
        sequences = itertools.chain.from_iterable(map(self._epoch, itertools.count()))
        return self._lessons(itertools.islice(sequences, first_step * self._shape[0], None))

    def held_out(self) -> Iterator[Lesson]:
        return self._lessons(iter(pack(self._lengths, self._held_out, self._shape[1])))

    def held_out_texts(self) -> list[Text]:
        """Returns them without their hidden states."""
        return [self._read(text, []) for text in self._held_out.tolist()]

    def _lessons(self, sequences: Iterator[Packed]) -> Iterator[Lesson]:
        while batch := list(itertools.islice(sequences, self._shape[0])):
            texts = [[self._read(text, self._names) for text in packed] for packed in batch]
            yield make_lesson(texts, self._names, self._shape)

    def _read(self, text: int, names: Sequence[str]) -> Text:
        shard = int(np.searchsorted(self._firsts, text, side="right")) - 1
        return self._corpus.read(shard, text - int(self._firsts[shard]), names)
