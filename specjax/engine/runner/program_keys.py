"""Names each program that an engine can compile, and lists them all."""

import enum
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from specjax.core.tree_shape import Shape
from specjax.decode.prefill import PrefillShape
from specjax.engine.policy.draft_shapes import DraftShapes
from specjax.engine.scheduling.batch import ScheduledPrefill, ScheduledRound
from specjax.engine.scheduling.buckets import Sizes

LAST_STAGE = -1


class Kind(enum.StrEnum):
    """`Lowering.lower` says which function each one runs."""

    STATE = "state"
    ENCODER = "encoder"
    PREFILL = "prefill"
    ROUND = "round"
    MIXED = "mixed"
    RESUME = "resume"
    LOGPROBS = "logprobs"
    PROMPT_LOGPROBS = "prompt-logprobs"
    TRACE = "trace"


class Phase(enum.StrEnum):
    """The part of a round that a program runs; see phases.py."""

    SCORE = "score"
    COMMIT = "commit"
    DRAFT = "draft"
    VERIFY = "verify"
    OBSERVE = "observe"
    DRAFT_CONSTRAINED = "draft-constrained"
    VERIFY_CONSTRAINED = "verify-constrained"
    SCORE_CONSTRAINED = "score-constrained"
    # These are a pipeline's, for prefill too; see decode/pipeline.py.
    EMBED = "embed"
    LAYERS = "layers"
    FINISH = "finish"
    FINISH_CONSTRAINED = "finish-constrained"
    COMMIT_LAYERS = "commit-layers"


class ProgramKey(NamedTuple):
    kind: Kind
    context: int = 0
    batch: int = 0
    shape: Shape | None = None  # of the draft trees
    prefill: PrefillShape | None = None
    phase: Phase | None = None
    patches: int = 0  # of an image
    stage: int = LAST_STAGE  # of a pipeline, on whose devices it runs

    @property
    def has_drafts(self) -> bool:
        return self.shape is not None and self.shape.size > 1

    def drafting(self, phase: Phase = Phase.DRAFT) -> "ProgramKey":
        """The program that drafts for this pass. It is the same beside prefill."""
        return ProgramKey(Kind.ROUND, self.context, self.batch, self.shape, phase=phase)


class ProgramKeys:
    def __init__(
        self, shapes: DraftShapes, sizes: Sizes, image_buckets: tuple[int, ...], host_samples: bool
    ) -> None:
        self._shapes = shapes
        self._sizes = sizes
        self._image_buckets = image_buckets
        self._host_samples = host_samples
        self._earlier_stages = range(sizes.num_stages - 1)

    def __iter__(self) -> Iterator[ProgramKey]:
        """Every program that generating may run."""
        return iter(dict.fromkeys(self._with_repeats()))

    def _with_repeats(self) -> Iterator[ProgramKey]:
        sizes = self._sizes
        for stage in (*self._earlier_stages, LAST_STAGE):
            yield ProgramKey(Kind.STATE, stage=stage)
        for patches in self._image_buckets:
            yield ProgramKey(Kind.ENCODER, patches=patches)
        for prefill, context in sizes.prefills:
            yield from self.for_pass(ProgramKey(Kind.PREFILL, context, prefill=prefill))
        for batch in sizes.batches.sizes:
            for context in sizes.contexts_of(batch).sizes:
                yield from self.for_rounds(batch, context)
        for batch in self._mixed_batches:
            for context, shape, prefill in itertools.product(
                sizes.contexts_of(batch).sizes, self._shapes.for_mixed_step(), sizes.mixed_prefills
            ):
                yield from self.for_pass(ProgramKey(Kind.MIXED, context, batch, shape, prefill))
        yield from self._for_logprobs()

    def for_grammars(self) -> Iterator[ProgramKey]:
        """Those that only requests with a grammar need, and some that they share with others."""
        for batch in self._sizes.batches.sizes:
            for context in self._sizes.contexts_of(batch).sizes:
                yield from self.for_rounds(batch, context, is_constrained=True)

    def for_pass(self, key: ProgramKey, is_constrained: bool = False) -> list[ProgramKey]:
        """The programs that run a prefill, a round or a mixed step, in order."""
        if self._earlier_stages:
            return self._for_pipeline(key, is_constrained)
        if key.kind != Kind.ROUND:
            return [key]
        return [key._replace(phase=phase) for phase in self._round_phases(is_constrained)]

    def _for_pipeline(self, key: ProgramKey, is_constrained: bool) -> list[ProgramKey]:
        def on_earlier_stages(phase: Phase) -> list[ProgramKey]:
            return [key._replace(phase=phase, stage=stage) for stage in self._earlier_stages]

        keys = []
        if key.shape:
            keys.append(key.drafting(Phase.DRAFT_CONSTRAINED if is_constrained else Phase.DRAFT))
        keys.append(key._replace(phase=Phase.EMBED))
        keys += on_earlier_stages(Phase.LAYERS)
        keys.append(
            key._replace(phase=Phase.FINISH_CONSTRAINED if is_constrained else Phase.FINISH)
        )
        if key.has_drafts:
            keys += on_earlier_stages(Phase.COMMIT_LAYERS)
        return keys

    def _round_phases(self, is_constrained: bool) -> tuple[Phase | None, ...]:
        if not is_constrained:
            return (Phase.SCORE, Phase.COMMIT) if self._host_samples else (None,)
        if self._host_samples:
            return Phase.DRAFT_CONSTRAINED, Phase.SCORE_CONSTRAINED, Phase.COMMIT
        return Phase.DRAFT_CONSTRAINED, Phase.VERIFY_CONSTRAINED

    def for_rounds(
        self, batch: int, context: int, is_constrained: bool = False
    ) -> list[ProgramKey]:
        """All that the policy may choose for a batch. The largest, and slowest, comes first."""
        shapes = self._shapes.for_batch(batch)
        keys = []
        for shape in reversed(shapes):
            keys += self.for_pass(ProgramKey(Kind.ROUND, context, batch, shape), is_constrained)
        if len(shapes) > 1:
            keys.append(ProgramKey(Kind.RESUME, context, batch))
        return keys

    def _for_logprobs(self) -> Iterator[ProgramKey]:
        sizes = self._sizes
        for batch in sizes.batches.sizes:
            shapes = self._shapes.for_batch(batch)
            if batch in self._mixed_batches:
                shapes += self._shapes.for_mixed_step()
            for shape in dict.fromkeys(shapes):
                yield ProgramKey(Kind.LOGPROBS, batch=batch, shape=shape)
        with_states = [prefill for prefill, _ in sizes.prefills if prefill.returns_states]
        yield from dict.fromkeys(map(prompt_logprobs_key, with_states))

    def name(self, key: ProgramKey) -> str:
        """For messages and the files of `specjax compile --dump`."""
        parts: list[str] = [key.kind]
        if key.context:
            parts.append(f"context{key.context}")
        if key.batch:
            parts.append(f"batch{key.batch}")
        if key.shape:
            parts.append(f"nodes{key.shape.size}")
            alike = [each for each in self._shapes.shapes if each.size == key.shape.size]
            if key.shape != alike[0]:
                parts.append(str(alike.index(key.shape) + 1))
        if key.prefill:
            is_packed = key.kind != Kind.PROMPT_LOGPROBS and key.prefill == self._packed_prefill
            if is_packed:
                parts.append(f"chunks{key.prefill.chunks}")
            parts.append(f"rows{key.prefill.tokens}")
        if key.patches:
            parts.append(f"patches{key.patches}")
        if key.phase:
            parts.append(key.phase)
        if key.stage != LAST_STAGE:
            parts.append(f"stage{key.stage}")
        return "-".join(parts)

    @property
    def _mixed_batches(self) -> tuple[int, ...]:
        if not self._sizes.mixes_prefill:
            return ()
        return self._sizes.mixed_batches(self._shapes.for_mixed_step()[-1].size).sizes

    @property
    def _packed_prefill(self) -> PrefillShape | None:
        return None if self._sizes.has_prompt_buckets else self._sizes.packed_prefill


def pass_key(prefill: ScheduledPrefill | None, round: ScheduledRound | None) -> ProgramKey:
    """For a prefill, a round, or both in one pass."""
    if round is None:
        assert prefill
        return ProgramKey(Kind.PREFILL, prefill.context, prefill=prefill.shape)
    key = ProgramKey(Kind.ROUND, round.context, round.size, round.plan.shape)
    return key._replace(kind=Kind.MIXED, prefill=prefill.shape) if prefill else key


def prompt_logprobs_key(prefill: PrefillShape) -> ProgramKey:
    """It depends only on the number of flat tokens."""
    return ProgramKey(Kind.PROMPT_LOGPROBS, prefill=PrefillShape(1, 1, prefill.tokens, True))
