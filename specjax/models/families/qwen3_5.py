"""The text model of Qwen3.5: Gated DeltaNet, with gated attention in every fourth layer."""

from dataclasses import replace

from specjax.checkpoints.hf_config import HFConfig
from specjax.checkpoints.regrouping import cut_rows, single_experts
from specjax.checkpoints.tensors import Tensors
from specjax.models.config import DecoderConfig
from specjax.models.config_readers import find_layers, read_decoder_config, read_qwen_experts
from specjax.models.decoder import Decoder
from specjax.models.layers.build_context import BuildContext
from specjax.models.layers.decoder_layers import DecoderLayer
from specjax.models.layers.delta_net import DeltaConfig, DeltaNet


class Qwen35(Decoder):
    def __init__(self, hf_config: HFConfig, build: BuildContext) -> None:
        period = hf_config.integer("full_attention_interval", 4)
        self.is_linear = find_layers(hf_config, "linear_attention", lambda i: (i + 1) % period > 0)
        self.recurrent = any(self.is_linear)
        self.delta = read_delta_config(hf_config)
        super().__init__(build, _read_config(hf_config))

    def make_layer(self, build: BuildContext, index: int) -> DecoderLayer:
        name = f"model.layers.{index}"
        mixer = None
        if self.is_linear[index]:
            mixer = DeltaNet(build, f"{name}.linear_attn", self.config, self.delta)
        return DecoderLayer(build, name, self.config.of_layer(index), window=None, mixer=mixer)


def _read_config(hf_config: HFConfig) -> DecoderConfig:
    if not hf_config.get("intermediate_size"):  # as in a model whose every layer has experts
        hf_config = hf_config.with_values(intermediate_size=hf_config.get("moe_intermediate_size"))
    config = replace(
        read_decoder_config(hf_config, 32768, default_head_dim=256, rotary_share=0.25),
        qkv_bias=hf_config.flag("attention_bias"),
        output_bias=hf_config.flag("attention_bias"),
        qk_norm=True,
        norm_offset=1.0,
        gated_attention=True,
    )
    return read_qwen_experts(hf_config, config)


def build_model(hf_config: HFConfig, build: BuildContext) -> Qwen35:
    """Unlike Qwen3-Next, it ignores these keys."""
    fixed = {"norm_topk_prob": True, "mlp_only_layers": None, "decoder_sparse_step": None}
    return Qwen35(hf_config.with_values(**fixed), build)


def read_delta_config(hf_config: HFConfig) -> DeltaConfig:
    config = DeltaConfig(
        key_heads=hf_config.integer("linear_num_key_heads", 16),
        heads=hf_config.integer("linear_num_value_heads", 32),
        key_dim=hf_config.integer("linear_key_head_dim", 128, high=4096),
        value_dim=hf_config.integer("linear_value_head_dim", 128, high=4096),
        kernel_size=hf_config.integer("linear_conv_kernel_dim", 4, 2, 16),
    )
    if config.heads % config.key_heads:
        hf_config.refuse("linear_num_key_heads", f"a divisor of the {config.heads} value heads")
    return config


def regroup(hf_config: HFConfig, stored: Tensors) -> tuple[HFConfig, Tensors]:
    """Splits DeltaNet's fused queries, keys and values, so that each can be sharded by heads."""
    config = read_delta_config(hf_config)
    tensors = single_experts(stored)
    for name, tensor in list(tensors.items()):
        layer, _, member = name.rpartition(".linear_attn.")
        is_filter = member == "conv1d.weight" and tensor.shape[1:] == (1, config.kernel_size)
        if not is_filter and member != "in_proj_qkv.weight":
            continue
        stem = f"{layer}.linear_attn.{'conv1d' if is_filter else 'in_proj'}"
        pieces = cut_rows(tensor, {f"{stem}_{n}.weight": w for n, w in config.widths.items()})
        if not pieces:  # its shape is wrong, which the loader will report
            continue
        del tensors[name]
        for piece_name, piece in pieces.items():
            if is_filter:
                piece = piece.reshaped(piece.shape[0] * config.kernel_size)
            tensors[piece_name] = piece
    return hf_config, tensors
