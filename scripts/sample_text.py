"""Real text that every Python installation has: the prose of its language reference."""

from pydoc_data.topics import topics

from specjax.checkpoints.checkpoint import Checkpoint


def sample_tokens(checkpoint: Checkpoint, count: int, text: str | None = None) -> list[int]:
    """The first `count` tokens of `text`, or by default of the language reference."""
    if not text:
        text = "\n".join(topics[name] for name in sorted(topics))
    assert checkpoint.tokenizer is not None
    return checkpoint.tokenizer.encode(text, add_special_tokens=False)[:count]
