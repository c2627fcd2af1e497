"""The back end for Hopper GPUs: the H100 and the H200."""

from dataclasses import dataclass

from specjax.ops.pallas.base import PallasKernels
from specjax.ops.pallas.cases import ExpertsCase
from specjax.ops.specs import KVCacheSpec


@dataclass(frozen=True)
class HopperKernels(PallasKernels):
    def cache_objection(self, spec: KVCacheSpec) -> str | None:
        return "this GPU has no kernel for it"

    def experts_objection(self, case: ExpertsCase) -> str | None:
        return "this GPU has no kernel for them"
