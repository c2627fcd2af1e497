"""What the configs of all drafters in the layout of speculators have in common."""

from collections.abc import Mapping
from typing import Any

from specjax.checkpoints.checkpoint import Checkpoint


def new_config(
    algorithm: str,
    architecture: str,
    layer: Mapping[str, Any],
    target: Checkpoint,
    draft_tokens: int,
) -> dict[str, Any]:
    verifier = {
        "name_or_path": target.address,
        "architectures": target.config.get("architectures", []),
    }
    return {
        "architectures": [architecture],
        "speculators_model_type": algorithm,
        "speculators_config": {
            "algorithm": algorithm,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": draft_tokens}],
            "verifier": verifier,
        },
        "transformer_layer_config": dict(layer),
    }
