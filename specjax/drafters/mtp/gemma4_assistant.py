"""Gemma 4's assistant. Its layers have only queries, and attend to the target's KV cache."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from specjax.checkpoints.checkpoint import Checkpoint
from specjax.checkpoints.quantization.scheme import read_scheme
from specjax.checkpoints.tensors import EMBEDDING, HEAD, INTEGER_TYPES, StoredTensor, Tensors
from specjax.core.arrays import MASKED, take
from specjax.core.attention_metadata import AttentionMetadata
from specjax.core.tree import Tree
from specjax.drafters.common.draft_files import Ambiguities
from specjax.drafters.common.features import GrowingDrafter, keep_latest, unless_first
from specjax.drafters.common.loader import check_sizes, misfit
from specjax.drafters.growth.drawn import grow
from specjax.drafters.protocol import DraftContext, Drafter, Facts, Observation, Proposal, Suspects
from specjax.models.config import DecoderConfig
from specjax.models.families.gemma4 import Gemma4, GemmaLayer
from specjax.models.families.gemma4_config import read_layers
from specjax.models.layers.build_context import BuildContext
from specjax.models.layers.embedding import Embedding
from specjax.models.layers.linear import Linear
from specjax.models.layers.norms import RMSNorm
from specjax.models.loading.build import build_abstract, build_from_tensors
from specjax.models.loading.dummy import dummy_tensors
from specjax.models.loading.load import abstract_model
from specjax.models.loading.precision import Precision
from specjax.models.registry import family_of
from specjax.models.target import Capacity, States
from specjax.ops.api import Live, Logits, Platform
from specjax.utils.errors import CheckpointError, OptionError, check_integer, show, summary

logger = logging.getLogger("specjax")

ORDERING = "masked_embedding.token_ordering"
OFFSET_KEY = "specjax_position_offset"  # in the config of an assistant that specjax has trained
Latest = Float[Array, "seats embed"]  # the target's final hidden state just before each root


class CentroidHead(nnx.Module):
    """An LM head that scores only the tokens of the `kept` likeliest clusters."""

    def __init__(
        self, build: BuildContext, name: str, clusters: np.ndarray, kept: int, width: int
    ) -> None:
        self.clusters = nnx.data(clusters)
        self.kept = kept
        outputs = {"masked_embedding.centroids": len(clusters)}
        self.centroids = Linear(build, outputs, width, ("clusters", "embed"))
        self.rows = nnx.data(build.weights.array(f"{name}.weight", (clusters.size, width)))

    def __call__(self, final: States, live: Live, context: DraftContext) -> Logits:
        greedy = jnp.zeros(len(live))
        keys = jnp.zeros((*live.shape, 2), jnp.uint32)
        best = context.sampler.pick(self.centroids(final, live), live, greedy, keys, self.kept)
        tokens = jnp.take(self.clusters, best.tokens, axis=0, mode="clip").reshape(*live.shape, -1)
        scores = (self.rows[tokens].astype(jnp.float32) * final[:, :, None]).sum(axis=-1)
        masked = jnp.full((*live.shape, self.clusters.size), MASKED)
        return jnp.put_along_axis(masked, tokens, scores, axis=-1, inplace=False)


class Assistant(GrowingDrafter):
    name = "assistant"
    lookahead = 0
    borrows_head = False

    def __init__(
        self, draft: Checkpoint, target: Checkpoint, offset: int, build: BuildContext
    ) -> None:
        hf_config = draft.config
        model = _fitting_target(draft, target)
        configs = _layer_configs(draft, target, model)
        config = configs[-1]
        self.offset = offset
        self.width = model.hidden_size
        self.embed_scale = model.config.embed_scale
        axes = "embed", "embed"
        self.before = Linear(build, {"pre_projection": config.hidden_size}, 2 * self.width, axes)
        self.after = Linear(build, {"post_projection": self.width}, config.hidden_size, axes)
        self.layers = nnx.List(
            GemmaLayer(build, f"model.layers.{n}", own, "q") for n, own in enumerate(configs)
        )
        # The target's layer whose KV cache each layer reads.
        self.kv_layers = tuple(model.lender(own.windows[0]) for own in configs)
        self.norm = RMSNorm.of(build, "model.norm", config)

        name = "model.embed_tokens" if config.tied_head else "lm_head"
        self.head_name = name
        self.head: Any
        if hf_config.flag("use_ordered_embeddings"):
            clusters = _clusters(draft, config.vocab_size)
            kept = hf_config.integer(
                "centroid_intermediate_top_k", 32, high=min(len(clusters), 128)
            )
            self.head = CentroidHead(build, name, clusters, kept, config.hidden_size)
        else:
            self.head = Embedding(build, name, config.vocab_size, config.hidden_size)
        banned = draft.generation_config.token_ids("suppress_tokens")
        self.banned = tuple(token for token in banned if 0 <= token < config.vocab_size)

    def init_state(self, capacity: Capacity) -> Latest:
        return jnp.zeros((capacity.seats, self.width))

    def observe(self, latest: Latest, seen: Observation, context: DraftContext) -> Latest:
        return keep_latest(latest, seen.final, seen, context)

    def propose(self, latest: Latest, context: DraftContext) -> tuple[Proposal, Latest]:
        def next_logits(states: States, tree: Tree, level: range) -> tuple[States, Logits]:
            """`states` has the target's hidden state, and then the feedback of each node."""
            live = tree.live[:, level.start :]
            embedded = context.target.embed(tree.tokens[:, level.start :]) * self.embed_scale
            first_feedback = 0 if level.start == 0 else 1  # the root reads the target's state
            feature = take(states, tree.parents[:, level.start :] + first_feedback)
            final = self._run(jnp.concatenate([embedded, feature], axis=-1), live, context)
            return jnp.hstack([states, self.after(final, live)]), self._logits(final, live, context)

        _, proposal = grow(context, next_logits, latest[context.sequences.seats, None])
        return unless_first(proposal, context), latest

    def _run(self, joined: States, live: Live, context: DraftContext) -> States:
        """Runs the layers, with every row at the position of the target's last cached token.

        That token is node 0 of the metadata. Rows attend to it and to the prefix before it.
        """
        batch, rows = live.shape
        last = jnp.maximum(context.sequences.root_positions - 1, 0)
        positions = jnp.broadcast_to(last[:, None], (batch, 1 + rows))
        mask = jnp.broadcast_to(jnp.arange(1 + rows) == 0, (batch, rows, 1 + rows))
        sequences = context.sequences
        metadata = AttentionMetadata(
            sequences.page_table, last, positions, mask, live, lengths=sequences.lengths
        )
        return self.run_layers(joined, metadata, context.target_cache)

    def run_layers(self, joined: States, metadata: AttentionMetadata, target_cache: Any) -> States:
        """`joined` has each row's embedded token beside its feature."""
        x = self.before(joined, metadata.live)
        for layer, kv_layer in zip(self.layers, self.kv_layers, strict=True):
            angles = layer.rope.angles(metadata, self.offset)
            x, _ = layer(x, metadata, angles, target_cache[kv_layer])
        return self.norm(x, metadata.live)

    def _logits(self, final: States, live: Live, context: DraftContext) -> Logits:
        if isinstance(self.head, CentroidHead):
            logits = self.head(final, live, context)
        else:
            logits = self.head(final, live)
        if self.banned:
            logits = logits.at[..., np.array(self.banned)].set(MASKED)
        return logits

    def describe(self) -> Facts:
        return super().describe() | {
            "keys and values": f"of the target's layers {list(self.kv_layers)}",
            "head": "by centroids" if isinstance(self.head, CentroidHead) else "whole",
            "position_offset": str(self.offset),
        }

    def suspects(self) -> Suspects:
        return {"the other position": {"position_offset": 1 - self.offset}}


def _fitting_target(draft: Checkpoint, target: Checkpoint) -> Gemma4:
    """Returns the target as an abstract model, if the assistant was made for it."""
    hf_config = draft.config
    model, _ = abstract_model(target.config)
    if not isinstance(model, Gemma4):
        raise misfit(hf_config, target, "it is an assistant of Gemma 4")
    width = hf_config.integer("backbone_hidden_size")
    tokens = hf_config.integer("vocab_size")
    check_sizes(hf_config, target, model, width, tokens)
    return model


def _layer_configs(draft: Checkpoint, target: Checkpoint, model: Gemma4) -> list[DecoderConfig]:
    """Returns each layer's config, with the KV heads of the target's layer that it reads."""
    configs = []
    for own in read_layers(draft.config):
        lender = model.lender(own.windows[0])
        kv_config = None if lender is None else model.configs[lender]
        if not kv_config or kv_config.head_dim != own.head_dim or own.heads % kv_config.kv_heads:
            raise misfit(draft.config, target, "its queries do not fit the target's keys")
        configs.append(replace(own, kv_heads=kv_config.kv_heads))
    return configs


def _clusters(draft: Checkpoint, vocab_size: int) -> np.ndarray:
    """Returns the tokens of each cluster, as [cluster, token]."""
    count = draft.config.integer("num_centroids", 2048)
    if vocab_size % count:
        draft.config.refuse("num_centroids", f"a divisor of the {vocab_size} tokens")
    stored = draft.tensors.get(ORDERING)
    if stored and stored.shape == (vocab_size,) and stored.dtype in INTEGER_TYPES:
        order = stored.read()
        if np.array_equal(np.sort(order), np.arange(vocab_size)):
            return order.astype(np.int32).reshape(count, -1)
    raise CheckpointError(f"In {show(draft.name)}, {ORDERING!r} must list each token once.")


def is_assistant(checkpoint: Checkpoint) -> bool:
    return checkpoint.config.get("model_type") in ("gemma4_assistant", "gemma4_unified_assistant")


def find(target: Checkpoint, has_weights: bool) -> Checkpoint | None:
    """Returns the assistant that is published beside a Gemma 4 target, if there is one."""
    if family_of(target.config).build is not Gemma4:
        return None
    try:
        if draft := target.sibling("-assistant"):
            read_scheme(draft.config)  # refuses a format that has no reader
    except CheckpointError as error:
        logger.warning("Its assistant cannot be used. %s", summary(error))
        return None
    return draft if draft and is_assistant(draft) else None


def ambiguities(draft: Checkpoint, target: Checkpoint, given: Mapping[str, Any]) -> Ambiguities:
    """Queries have the position of the last cached token in vLLM, and the next in transformers."""
    return {"position_offset": (0, 1)} if draft.config.get(OFFSET_KEY) is None else {}


def dummy_weights(draft: Checkpoint, target: Checkpoint) -> Tensors | None:
    if not is_assistant(draft):
        return None
    order = np.arange(draft.config.integer("vocab_size", high=2**24))
    draft.tensors = {ORDERING: StoredTensor(order.shape, "I64", lambda: order)}
    _, specs = build_abstract(partial(Assistant, draft, target, 0))
    return dummy_tensors(specs.shapes, draft.config) | draft.tensors


def used_tensors(draft: Checkpoint) -> Tensors:
    """Those that `Assistant` asks for as weights."""
    unused_table = HEAD if draft.config.flag("tie_word_embeddings", True) else EMBEDDING
    unused = ORDERING, unused_table
    return {name: tensor for name, tensor in draft.tensors.items() if name not in unused}


def load(
    draft: Checkpoint,
    target: Checkpoint,
    platform: Platform,
    precision: Precision,
    /,
    *,
    position_offset: int | None = None,
) -> Drafter:
    if platform.tp.degree != platform.tp.tp_size:
        raise OptionError(
            "An assistant reads the target's cache, so it is cut as the target is. "
            "Leave out its own tensor_parallel."
        )
    if position_offset is None:
        position_offset = draft.config.integer(OFFSET_KEY, 0, low=0, high=1)
    construct = partial(
        Assistant, draft, target, check_integer("position_offset", position_offset, 0, 1)
    )
    return build_from_tensors(construct, draft, used_tensors(draft), platform, precision)
