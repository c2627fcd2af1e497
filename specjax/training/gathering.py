"""Fills a corpus, through the batched engine."""

import itertools
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.core.progress import progress_bar
from specjax.engine.prompts import Request
from specjax.engine.recording import Recorded, Recording
from specjax.training.assignments import Assignment
from specjax.training.corpus import STATE_TYPE, Corpus, Text, state_names

# A shard is what memory holds, and what a killed run loses.
_SHARD_BYTES, _SHARD_SECONDS = 128 << 20, 60
_OWN_PROMPT_SHARE = 0.2  # of a sequence


class Gatherer:
    def __init__(
        self, corpus: Corpus, target: Checkpoint, taps: tuple[int, ...], options: Mapping[str, Any]
    ) -> None:
        """`options` are the engine's."""
        self._corpus, self._target, self._taps, self._options = corpus, target, taps, options

    def _states(self, recorded: Recorded) -> dict[str, np.ndarray]:
        arrays = recorded.final, *recorded.taps.swapaxes(0, 1)
        return {
            n: a.astype(STATE_TYPE) for n, a in zip(state_names(self._taps), arrays, strict=True)
        }

    def add_missing_states(self, shards: int) -> None:
        """Reads again the texts of a run that wanted other layers."""
        corpus = self._corpus
        if not (incomplete := [s for s in range(shards) if corpus.lacking(s, self._taps)]):
            return
        longest = max(int(corpus.lengths[shard].max()) for shard in incomplete)
        recording = Recording(
            self._target, self._taps, **{**self._options, "max_model_len": longest}
        )
        with progress_bar("Reading", len(incomplete), unit=" shards") as bar:
            for shard in incomplete:
                requests = enumerate(_reading(text.tokens.tolist()) for text in corpus.texts(shard))
                found = {each.label: self._states(each) for each in recording.run(requests)}
                names = corpus.lacking(shard, self._taps)
                corpus.add_states(shard, [{n: found[i][n] for n in names} for i in sorted(found)])
                bar.update()

    def add_texts(
        self,
        assignments: Iterator[Assignment],
        sampling: Mapping[str, Any],
        tokens: float,
        seconds: float,
    ) -> None:
        """Until the corpus has `tokens` scored ones, has taken `seconds`, or has every prompt."""
        corpus = self._corpus
        held, new = corpus.scored_tokens, (a for a in assignments if a.key not in corpus.keys)
        texts: list[Text] = []
        began = time.monotonic()

        def wanted() -> bool:
            spent = corpus.seconds + time.monotonic() - began
            return len(corpus.keys) + len(texts) < 2 or (held < tokens and spent < seconds)

        def save() -> None:
            nonlocal began, texts
            finished, texts, seconds_taken = texts, [], time.monotonic() - began
            began += seconds_taken
            if finished:
                corpus.add(finished, seconds_taken)

        if not wanted() or (first := next(new, None)) is None:
            return
        pending = itertools.takewhile(lambda _: wanted(), itertools.chain([first], new))
        total = None if tokens == float("inf") else tokens
        with progress_bar("Answering", total, initial=held, unit=" tokens", smoothing=0) as bar:
            try:
                for text in self._carry_out(pending, sampling):
                    texts.append(text)
                    held += (count := int(text.scored.sum()))
                    bar.update(count)
                    size = sum(array.nbytes for each in texts for array in each.states.values())
                    if size > _SHARD_BYTES or time.monotonic() - began > _SHARD_SECONDS:
                        save()
            finally:
                save()

    def _carry_out(
        self, assignments: Iterator[Assignment], sampling: Mapping[str, Any]
    ) -> Iterator[Text]:
        recording = Recording(self._target, self._taps, **self._options)
        room = max(int(_OWN_PROMPT_SHARE * self._options["max_model_len"]), 2)

        def request(assignment: Assignment) -> tuple[Assignment, Request]:
            if assignment.scored is not None:
                return assignment, _reading(assignment.tokens)
            own = {
                "temperature": 1,
                "top_p": 0.98,
                "min_new_tokens": min(4, room),
                "max_new_tokens": room,
            }
            options = sampling if assignment.closing is None else own
            return assignment, Request(assignment.tokens, seed=assignment.key, **options)

        for recorded in recording.run(map(request, assignments)):
            (key, tokens, scored, closing), result = recorded.label, recorded.result
            if closing is not None:
                written = result.token_ids[: -1 if result.finish_reason == "stop" else None]
                recording.submit(*request(Assignment(key, tokens + written + closing)))
                continue
            if scored is None:
                tokens = tokens + result.token_ids
                scored = np.arange(len(tokens)) >= len(result.prompt_token_ids)
            yield Text(key, np.array(tokens), scored, self._states(recorded))


def _reading(tokens: list[int]) -> Request:
    """Gives the states of all but the last."""
    return Request(tokens[:-1], max_new_tokens=1, min_new_tokens=0)
