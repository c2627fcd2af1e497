"""Runs the target in an engine, to fill a corpus with its answers and hidden states."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.data.hidden_states import Recorded, Recording
from specjax.engine.inputs.prompts import Request
from specjax.engine.outputs.request_state import RequestState
from specjax.engine.outputs.results import Result
from specjax.training.assignments import Assignment
from specjax.training.corpus import STATE_TYPE, Corpus, Text, state_names
from specjax.utils.progress import progress_bar

# A shard is written when it reaches either limit: the first bounds the memory in use, and the
# second the work that a killed run loses.
_SHARD_BYTES = 128 << 20
_SHARD_SECONDS = 60
_WRITING = {"temperature": 1, "min_p": 0.02}  # with which the target writes a prompt
# Its answers to such prompts take these in turn, since users decode both greedily and not.
_OWN_TEMPERATURES = 0.0, 0.7


class Gatherer:
    def __init__(
        self,
        corpus: Corpus,
        target: Checkpoint,
        taps: tuple[int, ...],
        options: Mapping[str, Any],
        generation_config: Mapping[str, Any] | None = None,
    ) -> None:
        """`options` are the engine's. `generation_config` applies to every request."""
        self._generation_config = generation_config
        self._corpus = corpus
        self._target = target
        self._taps = taps
        self._options = options

    def _prefill_request(self, tokens: list[int]) -> Request:
        """Returns a request that computes the hidden states of all `tokens` but the last."""
        changes = self._generation_config
        return Request(tokens[:-1], max_new_tokens=1, min_new_tokens=0, generation_config=changes)

    def _states(self, recorded: Recorded) -> dict[str, np.ndarray]:
        arrays = recorded.final, *recorded.taps.swapaxes(0, 1)
        return {
            name: array.astype(STATE_TYPE)
            for name, array in zip(state_names(self._taps), arrays, strict=True)
        }

    def add_missing_states(self, shards: int) -> None:
        """Prefills the texts of shards that lack some hidden states, such as other layers'."""
        corpus = self._corpus
        incomplete = [shard for shard in range(shards) if corpus.lacking(shard, self._taps)]
        if not incomplete:
            return
        longest = max(int(corpus.lengths[shard].max()) for shard in incomplete)
        recording = Recording(
            self._target, self._taps, **{**self._options, "max_model_len": longest}
        )
        with progress_bar("Reading", len(incomplete), unit=" shards") as bar:
            for shard in incomplete:
                requests = enumerate(
                    self._prefill_request(text.tokens.tolist()) for text in corpus.texts(shard)
                )
                found = {each.label: self._states(each) for each in recording.run(requests)}
                names = corpus.lacking(shard, self._taps)
                states = [{name: found[text][name] for name in names} for text in sorted(found)]
                corpus.add_states(shard, states)
                bar.update()

    def add_texts(
        self,
        assignments: Iterator[Assignment],
        sampling: Mapping[str, Any],
        tokens: float,
        seconds: float,
    ) -> None:
        """Generates texts until the corpus has `tokens` scored tokens or has taken `seconds`.

        It also stops when the assignments run out. Those that the corpus already has are skipped.
        """
        corpus = self._corpus
        new = (assignment for assignment in assignments if assignment.key not in corpus.keys)
        texts: list[Text] = []  # finished, but not yet in a shard
        held = corpus.scored_tokens  # the scored tokens of all finished texts
        written = held  # the same, with those of unfinished texts
        began = time.monotonic()  # when the current shard was begun
        saved = began

        def enough() -> bool:
            return written >= tokens or corpus.seconds + time.monotonic() - began >= seconds

        def wanted(_: Assignment) -> bool:
            """Training needs two texts, whatever the limits say."""
            return len(corpus.keys) + len(texts) < 2 or not enough()

        def save() -> None:
            nonlocal began, saved, texts
            saved = time.monotonic()
            if texts:
                # The texts are taken first, so that an interrupt cannot make them be added twice.
                finished = texts
                texts = []
                taken = saved - began
                began = saved
                corpus.add(finished, taken)
            if unfinished := _unfinished_texts(recording):
                corpus.hold_unfinished(unfinished, saved - began)

        first = next(new, None)
        if first is None or not wanted(first):
            return
        pending = itertools.takewhile(wanted, itertools.chain([first], new))
        recording = Recording(self._target, self._taps, **self._options_for(tokens - held))
        total = None if tokens == math.inf else tokens
        with progress_bar("Answering", total, initial=held, unit=" tokens", smoothing=0) as bar:
            try:
                for finished in self._carry_out(recording, pending, sampling, enough):
                    texts += finished
                    held += sum(int(text.scored.sum()) for text in finished)
                    growing = (_new_tokens(*pair) for pair in recording.unfinished)
                    written = max(held + sum(growing), written)
                    bar.update(min(written, tokens) - bar.n)
                    size = sum(array.nbytes for each in texts for array in each.states.values())
                    if size > _SHARD_BYTES or time.monotonic() - saved > _SHARD_SECONDS:
                        save()
            finally:
                save()

    def _options_for(self, tokens: float) -> dict[str, Any]:
        """Limits the batch, so that a small budget gives whole texts and not many beginnings."""
        fitting = max(tokens / self._options["max_model_len"], 2)
        return {**self._options, "max_num_seqs": int(min(self._options["max_num_seqs"], fitting))}

    def _carry_out(
        self,
        recording: Recording,
        assignments: Iterator[Assignment],
        sampling: Mapping[str, Any],
        enough: Callable[[], bool],
    ) -> Iterator[list[Text]]:
        """Runs the assignments, and yields the texts that each engine step finishes."""

        def request(assignment: Assignment, tokens: list[int]) -> Request:
            if assignment.scored is not None:
                return self._prefill_request(tokens)
            if assignment.writings:
                params = _WRITING | assignment.writings[0].options
            else:
                params = {**sampling, **(assignment.sampling or {})}
            defaults = {"seed": assignment.key, "generation_config": self._generation_config}
            options: dict[str, Any] = defaults | params
            return Request(tokens, images=assignment.images or None, **options)

        def go_on(assignment: Assignment, written: Result, has_stop_token: bool) -> None:
            """Submits the prompt so far: for its next stretch, or to be answered."""
            done, *rest = assignment.writings
            stretch = written.token_ids[:-1] if has_stop_token else written.token_ids
            usual = {"temperature": _OWN_TEMPERATURES[assignment.key % len(_OWN_TEMPERATURES)]}
            label = assignment._replace(writings=tuple(rest), sampling=usual | dict(sampling))
            tokens = [*written.prompt_token_ids, *stretch, *done.then]
            recording.submit(label, request(label, tokens))

        for step in recording.steps((each, request(each, each.tokens)) for each in assignments):
            stopping = enough()
            finished = []
            for recorded in step:
                label = recorded.label
                result = recorded.result
                if label.writings and not stopping:
                    go_on(label, result, recorded.has_stop_token)
                else:
                    text = slice(label.image_rows, None)
                    tokens = (result.prompt_token_ids + result.token_ids)[text]
                    states = {name: rows[text] for name, rows in self._states(recorded).items()}
                    finished.append(_text(label, tokens, states))
            if stopping:
                recording.wind_up()
            yield finished


def _text(assignment: Assignment, written: list[int], states: dict[str, np.ndarray]) -> Text:
    if assignment.scored is not None:
        return Text(assignment.key, np.array(assignment.tokens), assignment.scored, states)
    scored = np.arange(len(written)) >= len(assignment.tokens)
    return Text(assignment.key, np.array(written), scored, states)


def _new_tokens(assignment: Assignment, generation: RequestState) -> int:
    return generation.length - assignment.image_rows - len(assignment.tokens)


def _unfinished_texts(recording: Recording) -> list[Text]:
    """A text of an image is left out, since its states could not be computed from its tokens."""
    return [
        _text(assignment, [*generation.prompt, *generation.tokens], {})
        for assignment, generation in recording.unfinished
        if _new_tokens(assignment, generation) > 1 and not assignment.images
    ]
