"""Estimates the memory that an accelerator's programs need beside the weights and the KV cache.

The cache must be sized before any program is compiled, so the compiler cannot be asked. The factors
are upper bounds on what the H100's compiler reports, which `specjax compile` prints. They assume
attention kernels, which gather no context.
"""

from specjax.decode.state import Models
from specjax.decode.suspension import CATCH_UP_TOKENS
from specjax.engine.policy.draft_shapes import DraftShapes
from specjax.engine.scheduling.buckets import Sizes

_NUMBER_BYTES = 4
# Arrays of logits that are alive at once, with those that rank log-probabilities.
_ROUND_LOGIT_COPIES = 5
_PROMPT_LOGIT_COPIES = 3
# These two are for each row, in units of the hidden size. Attention keeps up to 16 partial results
# for a tree's node, and its heads may together be twice as wide as the hidden size.
_ACTIVATIONS = 16
_PARTIAL_RESULTS = 32
# Arrays as large as a batch's token ids, as for penalties and n-gram lookup.
_TOKEN_COPIES = 6


def estimate_scratch(models: Models, shapes: DraftShapes, sizes: Sizes) -> int:
    """The bytes that the largest program needs. Programs run one at a time."""
    target = models.target
    prefill = sizes.packed_prefill
    sequences = sizes.batches.sizes[-1]
    nodes = max(batch * shapes.for_batch(batch)[-1].size for batch in sizes.batches.sizes)
    tokens = nodes + max(prefill.tokens, sizes.lone_chunk(is_mixed=False))

    activations = (tokens * _ACTIVATIONS + nodes * _PARTIAL_RESULTS) * target.hidden_size
    token_ids = _TOKEN_COPIES * sequences * sizes.contexts.sizes[-1]
    round_logits = nodes * target.vocab_size
    needs = [
        max(activations, token_ids) + _ROUND_LOGIT_COPIES * round_logits,
        round_logits + _PROMPT_LOGIT_COPIES * prefill.tokens * target.vocab_size,
    ]
    if models.drafter.reads_states:
        observed = prefill.chunks * prefill.rows
        if len(shapes.shapes) > 1:  # a suspended drafter catches up
            observed = max(observed, sequences * CATCH_UP_TOKENS)
        needs.append(round_logits + observed * _ACTIVATIONS * target.hidden_size)
    return _NUMBER_BYTES * max(needs)
