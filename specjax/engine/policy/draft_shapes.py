"""The shapes that an engine compiles, and among which its policy chooses."""

from dataclasses import dataclass
from functools import partial

from specjax.core.tree_shape import DynamicTree, Shape, TreeShape
from specjax.decode.acceptance import Rule, match
from specjax.drafters import guard
from specjax.drafters.protocol import Drafter, NoDrafter
from specjax.ops.api import Platform
from specjax.utils.errors import OptionError

PLAIN = TreeShape.chain(0)
# Even kernels that skip padding rows move them about; up to this many, that is negligible.
_FREE_ROWS = 64


@dataclass(frozen=True)
class DraftShapes:
    shapes: tuple[Shape, ...]  # smallest first; a single one leaves nothing to choose
    trims: bool = False  # whether the round can cut a draft down, and save by it
    one_serves_all: bool = False  # whether trimming a large draft is as good as a small one
    scratch_slots: int = 0

    @property
    def slots(self) -> int:
        return max(self.scratch_slots, *(shape.slots for shape in self.shapes))

    def for_batch(self, size: int) -> tuple[Shape, ...]:
        if not self.one_serves_all:
            return self.shapes
        fitting = [shape for shape in self.shapes[2:] if size * shape.size <= _FREE_ROWS]
        return PLAIN, [self.shapes[1], *fitting][-1]


def resolve_drafting(
    drafter: Drafter,
    asked: TreeShape | DynamicTree | None,
    rule: Rule,
    platform: Platform,
    depth: int,
) -> tuple[Drafter, DraftShapes]:
    """The user's shape stands. Only `match` gives the same tokens whatever shapes are chosen."""
    if asked == PLAIN or (asked is None and isinstance(drafter, NoDrafter)):
        return NoDrafter(), DraftShapes((PLAIN,))
    if isinstance(drafter, NoDrafter):
        raise OptionError(
            "num_speculative_tokens or tree is set, but there is no drafter. Leave out one of them."
        )
    guard.taps_of(drafter, depth)
    menu = partial(DraftShapes, scratch_slots=guard.scratch_slots_of(drafter))

    if asked and asked.depth and asked.depth > (most := drafter.max_depth or asked.depth):
        raise OptionError(
            f"The drafter {drafter.name} drafts at most {most} token{'s' * (most > 1)} ahead, but "
            f"num_speculative_tokens or tree asks for {asked.depth}. Lower it, or leave it unset."
        )
    if asked is not None:
        shape = drafter.dynamic_shape(asked) if isinstance(asked, DynamicTree) else asked
        if shape is None:
            raise OptionError(
                f"The drafter {drafter.name} has no scores to grow a DynamicTree by. "
                "Give a static tree, or num_speculative_tokens."
            )
        return drafter, menu((shape,))
    shapes, trims = guard.shapes_of(drafter), platform.skips_padding
    if rule is not match:
        return drafter, menu((shapes[len(shapes) // 2],))
    return drafter, menu((PLAIN, *shapes), trims, one_serves_all=trims and drafter.fixed_cost)
