"""The platforms of accelerators, with their sizes but without their kernels."""

from specjax.core.tree_shape import DynamicTree
from specjax.drafters.common.features import FeatureDrafter
from specjax.engine.policy.draft_shapes import resolve_drafting
from specjax.jobs.compile.chips import CHIPS
from specjax.ops.platforms.select import xla_platform
from specjax.ops.platforms.sizes import for_paged_attention
from specjax.rules import Match


def platform_of(name):
    return for_paged_attention(xla_platform(CHIPS[name]))


def draft_shapes(platform, drafter=None, nodes=None):
    """By default, those of a drafter that grows its trees as EAGLE does."""
    asked = DynamicTree(nodes) if nodes else None
    return resolve_drafting(drafter or FeatureDrafter(), asked, Match(), platform, 32)[1]
