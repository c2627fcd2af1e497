"""Paged attention over trees."""

from pallas_kernels.hopper.attention.kernels import LARGEST_GROUP, attend, fold_latent, objection
from pallas_kernels.hopper.attention.operands import Queries
from pallas_kernels.hopper.attention.pages import PAGE_SIZE

__all__ = ["LARGEST_GROUP", "PAGE_SIZE", "Queries", "attend", "fold_latent", "objection"]
