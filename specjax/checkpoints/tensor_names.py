"""What the names of a checkpoint's tensors say about it."""

from specjax.checkpoints.checkpoint import Checkpoint


def has_part(checkpoint: Checkpoint, *parts: str) -> bool:
    """Whether any tensor's dotted name has one of `parts` as a component."""
    return any(f".{part}." in f".{name}." for name in checkpoint.tensors for part in parts)


def fuses(checkpoint: Checkpoint) -> bool:
    """Whether the checkpoint is a drafter with a layer that fuses in the target's hidden states.

    A whole model is not, though its MTP module may have such a layer.
    """
    is_model = any(name.startswith("model.layers.") for name in checkpoint.tensors)
    return not is_model and has_part(checkpoint, "fc", "input_norm1", "eagle_linear")
