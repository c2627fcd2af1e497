"""The sizes that an accelerator's programs are compiled for."""

import dataclasses

from specjax.ops.api import Platform


def for_paged_attention(platform: Platform) -> Platform:
    """Attention kernels follow each sequence's true length, so a few wide buckets are enough."""
    return dataclasses.replace(platform, context_buckets=(2048, 16384, 131072))
