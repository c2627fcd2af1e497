"""The shapes of draft that an engine compiles, and among which its policy chooses."""

from dataclasses import dataclass

from specjax.core.tree_shape import DynamicTree, GrownShape, Shape, TreeShape
from specjax.drafters import guard
from specjax.drafters.protocol import Drafter, NoDrafter, StaticShapeError
from specjax.ops.api import Platform
from specjax.rules.guard import check_rule_fits
from specjax.rules.protocol import Rule
from specjax.utils.errors import OptionError

PLAIN = TreeShape.chain(0)
# Even kernels that skip padding rows move them about; up to this many, that is negligible.
_FREE_ROWS = 64
# Drafters' own trees end at this many nodes, which suits a CPU. An accelerator gets a wider one.
_USUAL_NODES = 15
_WIDE_NODES = 31
# Where loops are unrolled, each node that is grown on its own adds a pass of the drafter to the
# program, and so launches and time to compile.
_MOST_UNROLLED_STEPS = 7


@dataclass(frozen=True)
class DraftShapes:
    shapes: tuple[Shape, ...]  # smallest first; with a choice, the first is `PLAIN`
    trims: bool = False  # whether the round can cut a draft down, and save time by it
    # Whether a large draft, once trimmed, costs no more than a small one. Each batch size then
    # needs only one shape besides `PLAIN`.
    large_is_free: bool = False
    scratch_slots: int = 0  # how far past the root the drafter writes in its own KV cache
    free_rows: int = 0  # the platform's

    @property
    def slots(self) -> int:
        """The room that a round needs in the KV cache."""
        return max(self.scratch_slots, *(shape.slots for shape in self.shapes))

    @property
    def max_depth(self) -> int:
        return max(shape.depth for shape in self.shapes)

    def for_batch(self, size: int) -> tuple[Shape, ...]:
        """The shapes that a batch of this bucket is compiled for."""
        if self.free_rows:
            return self._within_free_rows(size)
        if not self.large_is_free:
            return self.shapes
        fitting = [shape for shape in self.shapes[2:] if size * shape.size <= _FREE_ROWS]
        return PLAIN, fitting[-1] if fitting else self.shapes[1]

    def _within_free_rows(self, size: int) -> tuple[Shape, ...]:
        """Besides plain decoding and the smallest draft, the widest tree whose rows are free.

        The smallest is for large batches, and for a mixture of experts, where each row brings
        experts of its own. Chains all stay, since they differ in the drafter's steps.
        """
        free = [shape for shape in self.shapes[2:] if size * shape.size <= self.free_rows]
        chains = [shape for shape in free[:-1] if isinstance(shape, TreeShape) and shape.is_chain]
        return *self.shapes[:2], *chains, *free[-1:]

    def for_mixed_step(self) -> tuple[Shape, ...]:
        """A pass with chunks of prompts is bound by arithmetic, so only small drafts can pay."""
        return self.shapes[:2]

    def num_costs(self, shape: Shape, batch: int) -> int:
        """How many entries the round's table of costs has; 0 if it does not trim."""
        if not self.trims or shape.size == 1:
            return 0
        return batch * (shape.size - 1) + 1


def resolve_drafting(
    drafter: Drafter,
    asked: TreeShape | DynamicTree | None,
    rule: Rule,
    platform: Platform,
    target_depth: int,
) -> tuple[Drafter, DraftShapes]:
    """A shape that the user has asked for is the only one."""
    if asked == PLAIN or (asked is None and isinstance(drafter, NoDrafter)):
        return NoDrafter(), DraftShapes((PLAIN,))
    if isinstance(drafter, NoDrafter):
        raise OptionError(
            "num_speculative_tokens or tree is set, but there is no drafter. Leave out one of them."
        )
    guard.taps_of(drafter, target_depth)
    scratch_slots = guard.scratch_slots_of(drafter)
    if asked is not None:
        return drafter, DraftShapes((_asked_shape(drafter, asked),), scratch_slots=scratch_slots)

    shapes = guard.shapes_of(drafter)
    if rule.chains_only:
        shapes = tuple(dict.fromkeys(TreeShape.chain(shape.depth) for shape in shapes))
    if not rule.reproduces_plain:  # the tokens depend on the shape, so it must stay the same
        middle = shapes[len(shapes) // 2]
        check_rule_fits(rule, middle)
        return drafter, DraftShapes((middle,), scratch_slots=scratch_slots)
    if platform.free_rows:
        shapes = _widened(drafter, shapes)
    if platform.free_rows and platform.sampler.unrolls_loops:
        shapes = _with_few_steps(shapes)
    if platform.skips_padding and not drafter.fixed_cost and isinstance(shapes[-1], GrownShape):
        # The largest tree stops growing and is trimmed as needed, so it serves for the middle ones.
        shapes = tuple(dict.fromkeys((shapes[0], shapes[-1])))
    return drafter, DraftShapes(
        (PLAIN, *shapes),
        trims=platform.skips_padding,
        large_is_free=platform.skips_padding and drafter.fixed_cost,
        scratch_slots=scratch_slots,
        free_rows=platform.free_rows,
    )


def _widened(drafter: Drafter, shapes: tuple[Shape, ...]) -> tuple[Shape, ...]:
    """A drafter that stops at a chain or at a smaller tree has its reasons, and is left there."""
    largest = shapes[-1]
    if not isinstance(largest, GrownShape) or largest.size != 1 + _USUAL_NODES:
        return shapes
    wide = drafter.dynamic_shape(DynamicTree(_WIDE_NODES))
    return shapes if wide is None else (*shapes, wide)


def _with_few_steps(shapes: tuple[Shape, ...]) -> tuple[Shape, ...]:
    most = max(_MOST_UNROLLED_STEPS, _single_steps(shapes[0]))
    return tuple(shape for shape in shapes if _single_steps(shape) <= most)


def _single_steps(shape: Shape) -> int:
    """How many of a tree's nodes are grown one at a time, and not a level at a time."""
    if not isinstance(shape, GrownShape):
        return 0
    if shape.parts:
        return max(map(_single_steps, shape.parts))
    return shape.size - 1 if shape.width == 1 else 0


def _asked_shape(drafter: Drafter, asked: TreeShape | DynamicTree) -> Shape:
    most = drafter.max_depth
    if most and asked.depth and asked.depth > most:
        tokens = "token" if most == 1 else "tokens"
        raise OptionError(
            f"The drafter {drafter.name} drafts at most {most} {tokens} ahead, but "
            f"num_speculative_tokens or tree asks for {asked.depth}. Lower it, or leave it unset."
        )
    shape = drafter.dynamic_shape(asked) if isinstance(asked, DynamicTree) else asked
    if shape is None:
        raise StaticShapeError(
            f"The drafter {drafter.name} has no scores to grow a DynamicTree by. "
            "Give a static tree, or num_speculative_tokens."
        )
    return shape
