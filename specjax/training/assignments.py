"""The requests that fill the corpus: to answer a prompt, to write one, or to read a chat."""

import hashlib
import itertools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.data.workloads import Task, blaming
from specjax.engine.inputs.chat.messages import is_assistant, is_finished
from specjax.engine.inputs.options import Options
from specjax.engine.inputs.prompts import PromptEncoder, without_generation_prompt
from specjax.engine.scheduling.cache_sizing import MAX_CONTEXT
from specjax.models.loading.load import abstract_model
from specjax.training.corpus import Text
from specjax.training.own_prompts import FREE, Outline, draw_outline
from specjax.utils.errors import PromptError

_BLANK = "\N{OBJECT REPLACEMENT CHARACTER}"  # marks the user's text in a rendered chat template
_PROMPT_SHARE = 0.7  # the most of a sequence that a prompt written by the target may fill


class Writing(NamedTuple):
    """One stretch of a prompt that the target writes, and the fixed tokens that follow it."""

    options: dict[str, Any]
    then: list[int]


class Assignment(NamedTuple):
    """What the target must do to produce one text of the corpus."""

    key: int  # identifies the text in the corpus, and seeds its sampling
    tokens: list[int]
    scored: np.ndarray | None = None  # for a finished conversation, the assistant's tokens
    writings: tuple[Writing, ...] = ()  # what is left to write, if the target writes the prompt
    sampling: Mapping[str, Any] | None = None  # the prompt's own sampling params, from its file
    images: tuple[Any, ...] = ()
    image_rows: int = 0  # which come before `tokens` in the prompt, and are left out of the corpus


def _key(*parts: Any) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])


class Assigner:
    """Turns prompts into assignments, whose texts are at most `length` tokens long."""

    def __init__(self, target: Checkpoint, options: Options, length: int) -> None:
        self._tokenizer = target.tokenizer
        self._length = length
        templated = options.chat_template or (
            target.tokenizer and target.tokenizer.has_chat_template
        )
        self._options = replace(options, chat=options.chat and bool(templated))
        model, _ = abstract_model(target.config)
        self._vocab_size = model.vocab_size
        self._encoder = PromptEncoder(target.tokenizer, self._vocab_size, MAX_CONTEXT, model.vision)

    def from_tasks(self, tasks: Sequence[Task], seed: int) -> list[Assignment]:
        """Returns the assignments shuffled: files are often sorted, and time may run out."""
        found = {}
        for task in tasks:
            with blaming(task.origin):
                assignment = self._from_task(task)
            if assignment:
                found[assignment.key] = assignment
        if tasks and not found:
            raise PromptError(
                f"No prompt leaves room to answer in sequence_length={self._length - 1}. Raise it."
            )
        if len(found) < len(tasks):
            warnings.warn(
                f"{len(tasks) - len(found)} of {len(tasks)} prompts are left out, as repeats or as "
                f"too long for sequence_length={self._length - 1}.",
                stacklevel=2,
            )
        return sorted(found.values(), key=lambda assignment: _key(seed, assignment.key))

    def _from_task(self, task: Task) -> Assignment | None:
        options = replace(self._options, **task.options)
        if is_finished(task.prompt):
            return self._finished(task.prompt, options)
        tokens, image = self._encoder.read(task.prompt, options)
        image_rows = image.rows if image else 0
        tokens = tokens[image_rows:]
        if len(tokens) >= self._length - 1:
            return None
        sampling = task.sampling
        key = _key(tokens, sorted(sampling.items())) if sampling else _key(tokens)
        if image:
            key = _key(key, image.digest)
        return Assignment(key, tokens, sampling=sampling, images=task.images, image_rows=image_rows)

    def _finished(self, messages: list[Any], opened: Options) -> Assignment | None:
        """Encodes a finished conversation, and marks the assistant's tokens as scored."""
        whole = without_generation_prompt(opened)
        tokens = self._encoder.encode(messages, whole)[: self._length]

        def prefix_length(count: int, options: Options) -> int:
            """Returns how many of `tokens` the first `count` messages account for."""
            pairs = zip(tokens, self._encoder.encode(messages[:count], options), strict=False)
            return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))

        scored = np.zeros(len(tokens), bool)
        for index in range(1, len(messages)):
            if not is_assistant(messages[index]):
                continue
            start = prefix_length(index, opened)
            if start == len(tokens):
                break
            scored[start : prefix_length(index + 1, whole)] = True
        if not scored[2:].any():  # the first token that a drafter predicts is the third
            return None
        return Assignment(_key(tokens, "finished"), tokens, scored)

    def to_write(self, seed: int) -> Iterator[Assignment]:
        """Returns endless assignments in which the target writes the prompt too.

        A chat model completes an open user's turn (Magpie, Xu et al. 2024, arXiv 2406.08464),
        along an outline. A base model has no turns around the outline.
        """
        opening, closing = self._around_a_turn()
        if 2 * (len(opening) + len(closing) + 2) > self._length:
            raise PromptError(
                f"The chat template fills too much of sequence_length={self._length - 1}. Raise it."
            )
        keys = (_key("own", seed, number) for number in itertools.count())
        return (self._own_prompt(key, opening, closing) for key in keys)

    def _around_a_turn(self) -> tuple[list[int], list[int]]:
        """Returns the template's tokens before the user's text, and from there to the answer."""
        if not (self._tokenizer and self._options.chat):
            return [], []
        chats = self._encoder.chats
        text = chats.render([{"role": "user", "content": _BLANK}], self._options)
        before, _, after = text.partition(_BLANK)
        return chats.encode(before, self._options), chats.encode(after, self._options)

    def prompt_of(self, text: Text) -> list[int]:
        """Returns the tokens before a text's last answer, or half of a text without turns.

        The loss mask does not tell, since a prompt that the target wrote is scored too.
        """
        tokens = text.tokens.tolist()
        _, closing = self._around_a_turn()
        size = len(closing)
        ends = [end for end in range(size, len(tokens)) if tokens[end - size : end] == closing]
        return tokens[: ends[-1] if closing and ends else max(len(tokens) // 2, 1)]

    def _own_prompt(self, key: int, opening: list[int], closing: list[int]) -> Assignment:
        """An outline that does not fit gives way to a free prompt."""
        outline = draw_outline(key) if self._tokenizer else FREE
        room = int(_PROMPT_SHARE * self._length) - len(opening) - len(closing)
        texts = self._encode_outline(outline)
        wanted = sum(part.most for part in outline)
        if 2 * sum(map(len, texts)) > room:
            outline = FREE
            texts = [[]]
            wanted = FREE[0].most
        scale = min((room - sum(map(len, texts))) / wanted, 1)

        writings: list[Writing] = []
        for part, following in zip(outline, [*texts[1:], closing], strict=True):
            if part.most:
                most = max(int(scale * part.most), 1)
                least = min(max(int(scale * part.least), 2), most)
                limits = {"min_new_tokens": least, "max_new_tokens": most, "stop": part.stop}
                writings.append(Writing(limits, list(following)))
            else:
                writings[-1].then.extend(following)
        tokens = [*opening, *texts[0]] or [key % self._vocab_size]
        return Assignment(key, tokens, writings=tuple(writings))

    def _encode_outline(self, outline: Outline) -> list[list[int]]:
        encode = self._encoder.encode_text
        return [
            encode(part.text, add_special_tokens=False) if part.text else [] for part in outline
        ]


def mix(
    given: Iterator[Assignment], own: Iterator[Assignment], share: float
) -> Iterator[Assignment]:
    """Interleaves the assignments, so that `share` of them come from `own`.

    Once `given` runs out, all come from `own`, unless the share is 0.
    """
    if share < 1:
        owed = 0.0
        for assignment in given:
            yield assignment
            owed += share / (1 - share)
            yield from itertools.islice(own, int(owed))
            owed %= 1
    if share:
        yield from own
