"""Scores drafters on short answers that the target writes to a few built-in questions.

The target runs once, and its hidden states are kept. Each drafter then drafts a chain from every
token of the answers. The chain is made to follow the answer (teacher forcing), so that every depth
is scored at every token. The score is the cross-entropy with the target's distribution, which is
what drafters are trained on. It tells readings apart in far fewer tokens than acceptance does.
"""

import contextlib
import dataclasses
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.tokenizer import Tokenizer, with_date
from specjax.core.arrays import MASKED, NO_TOKEN, softmax, take
from specjax.core.sequences import Sampling, Sequences
from specjax.core.tree import Tree
from specjax.core.tree_shape import MAX_DRAFT_NODES, TreeShape
from specjax.drafters.protocol import DraftContext, Drafter, Observation
from specjax.drafters.readings.stepper import Stepper
from specjax.models.target import Activations, Capacity, Target
from specjax.ops.api import Logits, Picks, Platform, Sampler, score_and_pick

QUESTIONS = (
    "Explain in a paragraph how a refrigerator keeps food cold.",
    "Write a Python function that merges two sorted lists.",
    "A train goes 180 km in 2 hours. How far does it go in 5? Show each step.",
    "Write a letter that thanks a neighbour for watering my garden.",
)
ANSWER_TOKENS = 48  # how many tokens of each answer a chain is drafted from
DEPTH = 3  # the length of each chain
_CHUNK = 16  # the most tokens of a sequence in one pass
_TOP = 8  # how many of the target's likeliest tokens are compared singly; the rest count as one
_LEAST_PROB = 1e-4  # bounds the loss on a token that a reduced head lacks
_TEMPLATE_VARIABLES = {"add_generation_prompt": True, "enable_thinking": False}
# A template that prints the date must give the same prompt every day.
_FIXED_DATE = "2025-01-01"


class Score(NamedTuple):
    losses: Float[np.ndarray, "answers tokens"]  # the mean over the chain from each token
    accuracy: float  # how often the first draft is the target's likeliest token


class _Chunk(struct.PyTreeNode):
    """`count` tokens of each sequence from position `start`, with the target's hidden states."""

    start: Int[np.ndarray, "batch"]
    count: Int[np.ndarray, "batch"]
    states: Float[np.ndarray, "batch rows kinds embed"]  # the final state, then each tap


@dataclasses.dataclass
class _TeacherForcing:
    """A `Sampler` that records a drafter's logits, and forces it to draft the true tokens."""

    sampler: Sampler
    logits: list[Logits] = dataclasses.field(default_factory=list)

    unrolls_loops = False
    draft = score_and_pick

    def score(self, logits: Logits, tree: Tree, sequences: Sequences) -> Logits:
        self.logits.append(logits)
        depths = tree.depths[:, -logits.shape[1] :]
        following = take(sequences.tokens, sequences.lengths[:, None] + depths)
        return jnp.where(jnp.arange(logits.shape[-1]) == following[..., None], 0.0, MASKED)

    def pick(self, *arguments: Any) -> Any:
        return self.sampler.pick(*arguments)

    def sample(self, *arguments: Any) -> Any:
        return self.sampler.sample(*arguments)


def encode_questions(target: Checkpoint) -> list[list[int]]:
    """Returns the prompts. Without a tokenizer, each is only a first token."""
    if target.tokenizer is None:
        return [target.config.token_ids("bos_token_id")[:1] or [0]] * len(QUESTIONS)
    return [_encode(target.tokenizer, question) for question in QUESTIONS]


def _encode(tokenizer: Tokenizer, question: str) -> list[int]:
    if tokenizer.has_chat_template:
        # A template may need more than a user's message, and can raise anything if so.
        with contextlib.suppress(Exception):
            template = with_date(tokenizer.chat_template(None, has_tools=False), _FIXED_DATE)
            messages = [{"role": "user", "content": question}]
            text = tokenizer.render_chat(template, messages, _TEMPLATE_VARIABLES)
            return tokenizer.encode(text, add_special_tokens=False)
    return tokenizer.encode(f"Question: {question}\nAnswer:", add_special_tokens=True)


class Answers:
    """The target's answers to `prompts`, with its hidden states at the layers `taps`."""

    def __init__(
        self, stages: list[Any], platform: Platform, prompts: list[list[int]], taps: tuple[int, ...]
    ) -> None:
        """`stages` are the parts of the target in a pipeline, or else only the target."""
        self._target = stages[-1]
        self._platform = platform
        self._taps = taps
        batch = len(prompts)
        longest = max(map(len, prompts)) + ANSWER_TOKENS + DEPTH
        pages = math.ceil((longest + MAX_DRAFT_NODES) / platform.page_size)
        # As in an engine, page 0 and seat 0 belong to padding.
        self._capacity = Capacity(1 + batch * pages, platform.page_size, 1 + batch)
        self._sequences = _as_batch(prompts, pages, platform.page_size)
        self._steppers = self._compile_target(stages)
        self._prompt_chunks = self._prefill()
        self._answer_chunks, self._picks = self._decode()

    def _compile_target(self, stages: list[Any]) -> list[Stepper]:
        """A pipeline's activations go through the host here, since they are few."""

        def empty_cache(stage: Target) -> Any:
            return stage.empty_cache(self._capacity)

        parts: list[Any] = [(-1, self._embed, lambda _: None)] if len(stages) > 1 else []
        parts += [(index, self._run_stage, empty_cache) for index in range(len(stages) - 1)]
        zeros = np.zeros(len(self._sequences.lengths), np.int32)
        padding = (self._sequences, zeros, zeros, None)
        steppers = []
        for index, step, initial_state in parts:
            platform = self._platform.on_stage(index)
            stepper = Stepper("scoring", platform, stages[index], initial_state, step, padding)
            padding = (*padding[:-1], stepper(padding))
            steppers.append(stepper)
        last = Stepper(
            "scoring-target", self._platform, self._target, empty_cache, self._run_target, padding
        )
        return [*steppers, last]

    def _run_pass(self, start: Any, count: Any) -> Any:
        results = None
        for stepper in self._steppers:
            results = stepper((self._sequences, start, count, results))
        return results

    def _prefill(self) -> list[_Chunk]:
        """Runs the target on each prompt, except for its last token."""
        chunks = []
        last = self._sequences.lengths - 1
        for first in range(0, last.max(), _CHUNK):
            start = np.minimum(first, last)
            count = np.minimum(last - start, _CHUNK)
            states, _, _ = self._run_pass(start, count)
            chunks.append(_Chunk(start, count, states))
        return chunks

    def _decode(self) -> tuple[list[_Chunk], Picks]:
        """Writes the answers. Returns each step's chunk, and the top tokens by [answer, step].

        The answers are sampled, with a fixed seed, because greedy ones can fall into loops.
        """
        random = np.random.default_rng(0)
        chunks = []
        top_tokens = []
        top_probs = []
        for step in range(ANSWER_TOKENS + DEPTH):
            start = self._sequences.lengths - 1 + step
            count = np.ones_like(start)
            states, tokens, probs = self._run_pass(start, count)
            chunks.append(_Chunk(start, count, states[:, :1].copy()))
            top_tokens.append(tokens)
            top_probs.append(probs)
            ranks = np.argmax(probs / random.exponential(size=probs.shape), axis=1)
            drawn = tokens[np.arange(len(tokens)), ranks]
            self._sequences = _with_tokens(self._sequences, start + 1, drawn)
        return chunks, Picks(np.stack(top_tokens, axis=1), np.stack(top_probs, axis=1))  # type: ignore[arg-type]

    def score(self, drafter: Drafter) -> Score:
        depth = min(DEPTH, drafter.max_depth or DEPTH)

        def inputs(chunk: _Chunk, first_draft: int) -> Any:
            padding = (0, 0), (0, _CHUNK - chunk.states.shape[1]), (0, 0), (0, 0)
            padded = chunk.replace(states=np.pad(chunk.states, padding))
            likeliest = self._picks.tokens[:, first_draft : first_draft + depth]
            return self._sequences, padded, likeliest

        draft = Stepper(
            "scoring-drafter",
            self._platform,
            modules=(self._target, drafter),
            initial_state=lambda modules: modules[1].init_state(self._capacity),
            step=self._draft,
            example_inputs=inputs(self._answer_chunks[0], 0),
            reads=self._steppers[-1],
        )
        for chunk in self._prompt_chunks:
            draft(inputs(chunk, 0))

        losses = []
        hits = []
        for step, chunk in enumerate(self._answer_chunks[:ANSWER_TOKENS]):
            # The token that this step drew is the root, so the drafts are for the steps after it.
            drafted, highest = draft(inputs(chunk, step + 1))
            target_probs = np.asarray(self._picks.chances[:, step + 1 : step + 1 + depth])
            losses.append(_cross_entropy(target_probs, drafted).mean(axis=1))
            hits.append(drafted[:, 0, 0] >= highest[:, 0])
        return Score(np.stack(losses, axis=1), float(np.mean(hits)))

    def _embed(self, target: Any, state: None, inputs: Any, _: None) -> tuple[None, Activations]:
        sequences, start, count, _ = inputs
        live = sequences.attention_metadata(start, count, _CHUNK).live
        return None, target.begin_pass(sequences.read(start, _CHUNK), live, None)

    def _run_stage(self, stage: Any, cache: Any, inputs: Any, _: None) -> tuple[Any, Activations]:
        sequences, start, count, received = inputs
        metadata = sequences.attention_metadata(start, count, _CHUNK)
        activations, cache = stage.run_stage(received, metadata, cache, self._taps)
        return stage.commit(cache, metadata, None), activations

    def _run_target(self, target: Any, cache: Any, inputs: Any, _: None) -> tuple[Any, list[Array]]:
        """Runs one pass. Returns the hidden states, and the top tokens after the first row."""
        sequences, start, count, received = inputs
        metadata = sequences.attention_metadata(start, count, _CHUNK)
        if received is None:
            final, taps, cache = target(sequences.read(start, _CHUNK), metadata, cache, self._taps)
        else:
            final, taps, cache = target.end_pass(received, metadata, cache, self._taps)
        live = metadata.live[:, :1]
        tokens, probs = self._platform.sampler.pick(
            target.logits(final[:, :1], live),
            live,
            sequences.sampling.temperature,
            jnp.zeros((*live.shape, 2), jnp.uint32),
            min(_TOP, target.vocab_size),
        )
        states = jnp.stack([final, *taps], axis=2)
        return target.commit(cache, metadata, None), [states, tokens[:, 0], probs[:, 0]]

    def _draft(
        self, modules: tuple[Target, Drafter], state: Any, inputs: Any, target_cache: Any
    ) -> tuple[Any, list[Array]]:
        """Lets the drafter observe a chunk and draft a chain.

        For each depth, returns the drafter's probabilities for the target's `likeliest` tokens, and
        its highest probability for any token.
        """
        target, drafter = modules
        sequences, chunk, likeliest = inputs
        start = chunk.start
        count = chunk.count
        states = chunk.states
        sequences = sequences.replace(lengths=start + count + 1)
        sampler = _TeacherForcing(self._platform.sampler)
        shape = TreeShape.chain(likeliest.shape[1])
        context = DraftContext(sequences, shape, target, target_cache, sampler, shares_noise=False)
        taps = tuple(states[:, :, 1 + self._taps.index(tap)] for tap in drafter.taps())
        tokens = sequences.read(start, _CHUNK)
        final = states[:, :, 0]
        seen = Observation(tokens, start, count, final, taps, checked=None, begins=start == 0)
        state = drafter.observe(state, seen, context)
        _, state = drafter.propose(state, context)

        probabilities = softmax(jnp.concatenate(sampler.logits, axis=1)[:, : shape.depth])
        drafted = jnp.take_along_axis(probabilities, likeliest, axis=-1, mode="clip")
        return state, [drafted, probabilities.max(axis=-1)]


def _cross_entropy(target: np.ndarray, draft: np.ndarray) -> np.ndarray:
    """Takes the probabilities of a few tokens, and treats all other tokens as one.

    NaNs from a pass that overflowed count as 0.
    """

    def with_the_rest(probs: np.ndarray) -> np.ndarray:
        rest = np.maximum(1 - probs.sum(axis=-1, keepdims=True), 0)
        return np.nan_to_num(np.concatenate([probs, rest], axis=-1))

    return -(with_the_rest(target) * np.log(with_the_rest(draft) + _LEAST_PROB)).sum(axis=-1)


def _with_tokens(sequences: Any, positions: np.ndarray, new: np.ndarray) -> Sequences:
    tokens = sequences.tokens.copy()
    tokens[np.arange(len(tokens)), positions] = new
    return sequences.replace(tokens=tokens)


def _as_batch(prompts: list[list[int]], pages: int, page_size: int) -> Any:
    """Builds a greedy batch on the host, in which each prompt has `pages` pages of its own."""
    batch = len(prompts)

    def column(value: float, dtype: Any, *width: int) -> Any:
        return np.full((batch, *width), value, dtype)

    tokens = column(0, np.int32, pages * page_size)
    for row, prompt in zip(tokens, prompts, strict=True):
        row[: len(prompt)] = prompt
    sampling = Sampling(
        seed=column(0, np.uint32, 2),
        temperature=column(0, np.float32),
        top_k=column(0, np.int32),
        top_p=column(1, np.float32),
        min_p=column(0, np.float32),
        repetition_penalty=column(1, np.float32),
        frequency_penalty=column(0, np.float32),
        presence_penalty=column(0, np.float32),
        min_length=column(0, np.int32),
        stop_ids=column(NO_TOKEN, np.int32, 1),
        bias_ids=column(NO_TOKEN, np.int32, 1),
        bias=column(0, np.float32, 1),
        lasting_biases=column(0, np.int32),
    )
    lengths: Any = np.array([len(prompt) for prompt in prompts], np.int32)
    seats: Any = 1 + np.arange(batch, dtype=np.int32)
    page_table: Any = 1 + np.arange(batch * pages, dtype=np.int32).reshape(batch, pages)
    salts = column(0, np.uint32, 2)
    return Sequences(tokens, lengths, lengths, seats, page_table, sampling, salts)
