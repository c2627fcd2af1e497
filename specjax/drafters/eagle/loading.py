"""Reads the config of an EAGLE checkpoint's decoder layers."""

from dataclasses import replace

from specjax.drafters.common.loader import DraftLoader
from specjax.models.config import DecoderConfig
from specjax.models.config_readers import read_layer_windows
from specjax.models.families import minicpm


class EagleLoader(DraftLoader):
    def layer_config(self) -> DecoderConfig:
        """Configs disagree about what their flags for biases mean, so the tensors decide."""
        hf_config = self.hf_config
        has = self.files.has
        if has("input_norm1.weight"):  # only MiniCPM's drafters have this norm
            depth = hf_config.number("mup_denominator", self.target_model.depth + 1)
            return minicpm.read_config(hf_config, depth)
        config = self.read_layer(default_context=2048)
        growth = hf_config.section("llama_4_scaling")
        window = hf_config.integer("sliding_window") if hf_config.get("sliding_window") else None
        first_sliding = 0 if self.files.dialect == "Mistral" else len(config.windows)
        if growth.values:
            period = growth.integer("original_max_position_embeddings")
            config = replace(config, query_growth=(growth.number("beta"), period))
        return replace(
            config,
            windows=read_layer_windows(hf_config, window, first_sliding),
            qkv_bias=any(has(f"layers.0.self_attn.{name}_proj.bias") for name in "qkv"),
            output_bias=has("layers.0.self_attn.o_proj.bias"),
            mlp_bias=has("layers.0.mlp.up_proj.bias"),
            qk_norm=hf_config.get("model_type") == "qwen3",
        )
