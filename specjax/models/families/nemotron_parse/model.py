"""Nemotron Parse 3.5: mBART's decoder, without positions, after a prefix of image embeddings."""

import math
import re
from dataclasses import replace
from typing import Any

from flax import nnx
from jaxtyping import Array

from specjax.checkpoints.hf_config import HFConfig
from specjax.checkpoints.regrouping import cut_rows
from specjax.checkpoints.tensors import INTEGER_TYPES, Tensors
from specjax.models.config import DecoderConfig
from specjax.models.config_readers import MAX_LAYERS
from specjax.models.decoder import Decoder
from specjax.models.families.nemotron_parse.vision import RADIO, ParseVision, Tower
from specjax.models.layers.attention import Attention
from specjax.models.layers.build_context import BuildContext
from specjax.models.layers.decoder_layers import DecoderLayer
from specjax.models.layers.mlp import PlainMLP
from specjax.models.layers.norms import LayerNorm
from specjax.models.layers.rope import Rope
from specjax.models.target import ImageEmbeddings, States
from specjax.ops.api import Live
from specjax.utils.errors import CheckpointError, is_integer

HEAD_PREFIXES = "decoder.extra_proj.", "decoder.extra_heads."
_EPSILON = 1e-5
_SO400M = "vit_so400m_patch16_224"


class ParseLayer(DecoderLayer):
    def __init__(self, build: BuildContext, name: str, config: DecoderConfig) -> None:
        width = config.hidden_size
        self.input_layernorm = LayerNorm(build, f"{name}.self_attn_layer_norm", width, _EPSILON)
        self.self_attn = Attention(build, f"{name}.self_attn", config, window=None)
        self.mlp_layernorm = LayerNorm(build, f"{name}.final_layer_norm", width, _EPSILON)
        self.mlp = PlainMLP(build, name, width, config.intermediate_size)


class Parse(Decoder):
    def __init__(self, hf_config: HFConfig, build: BuildContext) -> None:
        super().__init__(build, _read_config(hf_config))
        if not self.is_last_stage:
            return
        self.first_norm = LayerNorm(build, "model.layernorm_embedding", self.hidden_size, _EPSILON)
        self.vision = nnx.data(
            ParseVision(build, hf_config, _read_tower(hf_config), self.hidden_size)
        )

    def make_layer(self, build: BuildContext, index: int) -> ParseLayer:
        return ParseLayer(build, f"model.layers.{index}", self.config)

    def make_norm(self, build: BuildContext) -> LayerNorm:
        return LayerNorm(build, "model.layer_norm", self.hidden_size, _EPSILON)

    def embed_inputs(
        self, tokens: Array, live: Live, images: ImageEmbeddings | None = None
    ) -> States:
        return self.first_norm(super().embed_inputs(tokens, live, images), live)


def _read_config(hf_config: HFConfig) -> DecoderConfig:
    decoder = hf_config.section("decoder")
    if not decoder.flag("causal_vision_prefix"):
        decoder.refuse(
            "causal_vision_prefix", "true, as the encoder-decoders before Parse 3.5 are not read"
        )
    decoder.choice("activation_function", ("gelu",), "gelu")
    width = decoder.integer("d_model")
    heads = decoder.integer("decoder_attention_heads")
    kv_heads = decoder.integer("self_attention_kv_heads", heads)
    if width % heads or heads % kv_heads:
        decoder.refuse(
            "decoder_attention_heads", "a divisor of d_model and a multiple of the key heads"
        )
    config = DecoderConfig(
        vocab_size=decoder.integer("vocab_size"),
        hidden_size=width,
        intermediate_size=decoder.integer("decoder_ffn_dim"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=width // heads,
        norm_epsilon=_EPSILON,
        rope=Rope((), 1.0, hf_config.integer("max_sequence_length", 16384, low=2), 0.0, "none"),
        tied_head=hf_config.flag("tie_word_embeddings", True),
        windows=(None,) * decoder.integer("decoder_layers", high=MAX_LAYERS),
    )
    scale = math.sqrt(width) if decoder.flag("scale_embedding", True) else 1.0
    return replace(config, qkv_bias=True, output_bias=True, embed_scale=scale)


def _read_tower(hf_config: HFConfig) -> Tower:
    """The config only names the vision tower, so its sizes are defaults until `regroup` has run."""
    encoder = hf_config.section("encoder")
    encoder.section("args").choice("model", (_SO400M,), _SO400M)
    width = hf_config.integer("vision_spatial_dim", 1152)
    heads = encoder.integer("num_attention_heads", 16)
    if width % heads:
        hf_config.refuse("vision_spatial_dim", f"a multiple of the {heads} heads")
    prepended = encoder.integer("num_prefix_tokens", 10, high=1024)
    summarised = encoder.listed(
        "summary_idxs", f"rows below {prepended}", lambda n: is_integer(n) and 0 <= n < prepended
    )
    if not summarised:
        count = hf_config.integer("vision_summary_dim", 2 * width) // width
        summarised = list(range(min(count, prepended)))
    return Tower(
        width=width,
        depth=encoder.integer("num_hidden_layers", 27, high=MAX_LAYERS),
        heads=heads,
        inner=encoder.integer("intermediate_size", 4304),
        field=encoder.integer("position_grid", 128, high=1024),
        prepended=prepended,
        summarised=tuple(summarised),
    )


def regroup(hf_config: HFConfig, stored: Tensors) -> tuple[HFConfig, Tensors]:
    """Renames the decoder's tensors, flattens convolutions and splits the tower's fused QKV."""
    unused = (*HEAD_PREFIXES, f"{RADIO}.input_conditioner.", f"{RADIO}.summary_idxs")
    tensors: Tensors = {}
    width = _read_tower(hf_config).width
    for name, tensor in stored.items():
        if name.startswith(unused):
            continue
        if name.startswith("encoder.conv") and len(tensor.shape) > 2:
            tensor = tensor.reshaped(tensor.shape[0], math.prod(tensor.shape[1:]))
        name = re.sub(r"^decoder\.", "model.", name).replace(".out_proj.", ".o_proj.")
        thirds = {name.replace(".qkv.", f".{n}."): width for n in "qkv"}
        if ".qkv." in name and (pieces := cut_rows(tensor, thirds)):
            tensors |= pieces
        else:
            tensors[name] = tensor
    return _complete(hf_config, stored), tensors


def _complete(hf_config: HFConfig, stored: Tensors) -> HFConfig:
    """Adds to the config the vision tower's sizes, which only its tensors tell."""
    found: dict[str, Any] = {}
    numbers = (re.match(rf"{RADIO}\.model\.blocks\.(\d{{1,4}})\.", name) for name in stored)
    if blocks := {int(number[1]) for number in numbers if number}:
        found["num_hidden_layers"] = max(blocks) + 1
    sizes = {
        "intermediate_size": ("blocks.0.mlp.fc1.weight", lambda shape: shape[0]),
        "num_prefix_tokens": ("patch_generator.cls_token.token", lambda shape: shape[0]),
        "position_grid": ("patch_generator.pos_embed", lambda shape: math.isqrt(shape[-2])),
    }
    for key, (name, size_of) in sizes.items():
        if (tensor := stored.get(f"{RADIO}.model.{name}")) and len(tensor.shape) > 1:
            found[key] = size_of(tensor.shape)
    if rows := stored.get(f"{RADIO}.summary_idxs"):
        if rows.dtype not in INTEGER_TYPES or len(rows.shape) != 1 or rows.shape[0] > 1024:
            raise CheckpointError(
                f"Beside {hf_config.origin}, 'summary_idxs' must be a few integers."
            )
        found["summary_idxs"] = rows.read().tolist()
    return hf_config.with_values(encoder={**hf_config.section("encoder").values, **found})
