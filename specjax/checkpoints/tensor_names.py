"""What the names of a checkpoint's tensors say about it."""

from specjax.checkpoints.checkpoint import Checkpoint


def has_part(checkpoint: Checkpoint, *parts: str) -> bool:
    return any(f".{part}." in f".{name}." for name in checkpoint.tensors for part in parts)


def fuses(checkpoint: Checkpoint) -> bool:
    """A whole model may have such a tensor too, in its MTP module."""
    is_model = any(name.startswith("model.layers.") for name in checkpoint.tensors)
    return not is_model and has_part(checkpoint, "fc", "input_norm1", "eagle_linear")
