"""Language models: shared layers, a file for each family, and the loading of their weights.

The names here are those from which a family of one's own is built. See docs/models.md.
"""

from specjax.checkpoints.hf_config import HFConfig
from specjax.models.config import DecoderConfig
from specjax.models.config_readers import read_decoder_config
from specjax.models.decoder import Decoder
from specjax.models.layers.attention import Attention
from specjax.models.layers.build_context import BuildContext
from specjax.models.layers.decoder_layers import DecoderLayer
from specjax.models.layers.linear import Linear
from specjax.models.layers.mlp import GatedMLP
from specjax.models.layers.norms import LayerNorm, RMSNorm

__all__ = [
    "Attention",
    "BuildContext",
    "Decoder",
    "DecoderConfig",
    "DecoderLayer",
    "GatedMLP",
    "HFConfig",
    "LayerNorm",
    "Linear",
    "RMSNorm",
    "read_decoder_config",
]
