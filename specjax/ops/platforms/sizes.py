"""The sizes that the programs of GPUs and TPUs are compiled for.

Each bucket costs several programs, so there are only as many as padding makes necessary.
"""

import dataclasses

from specjax.ops.api import Platform

ACCELERATORS = ("gpu", "tpu")

# XLA's products pay for every row beyond the free ones, be it padding or not.
_XLA_BATCHES = (1, 8, 32, 128, 256, 512, 1024, 2048)
_XLA_CHUNKS = (128, 512)
# The Hopper kernels skip tiles of rows that are all padding.
_HOPPER_BATCHES = (1, 8, 64, 256, 512, 1024, 2048)
_HOPPER_CHUNKS = (256, 2048)


def for_accelerator(platform: Platform) -> Platform:
    """Sizes for XLA's own products and attention."""
    return dataclasses.replace(
        platform,
        batch_buckets=_XLA_BATCHES,
        chunk_buckets=_XLA_CHUNKS,
        # At their makers' peak figures, these chips do 150 to 560 operations for each byte read.
        free_rows=128,
    )


def for_paged_attention(platform: Platform) -> Platform:
    """Sizes for attention kernels that follow each sequence's true length.

    The context bucket is then only the width of the token ids and page tables that a step gathers.
    At 131,072 tokens those are 0.5 MB a sequence, which matters only to a large batch.

    Other buckets than those of `for_accelerator` are a caller's own, or a CPU's, and are kept.
    """
    platform = dataclasses.replace(platform, context_buckets=(8192,), free_context_tokens=2**22)
    if (platform.batch_buckets, platform.chunk_buckets) != (_XLA_BATCHES, _XLA_CHUNKS):
        return platform

    # A chunk of 512 tokens is bound by arithmetic already, so a longer one would gain little, and
    # would delay the answers that share its pass.
    platform = dataclasses.replace(
        platform, max_shared_chunk=512, default_max_num_seqs=256, gathers_context=False
    )
    if getattr(platform.device, "compute_capability", None) != "9.0":
        return dataclasses.replace(platform, max_chunks=4, mixed_round_rows=128)
    return dataclasses.replace(
        platform,
        batch_buckets=_HOPPER_BATCHES,
        chunk_buckets=_HOPPER_CHUNKS,
        mixed_round_rows=1024,
        prefill_pays_by_token=True,
    )
