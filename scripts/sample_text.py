"""Real text that every Python installation has: the prose of its language reference."""

from pydoc_data.topics import topics

from specjax.checkpoints.checkpoint import Checkpoint


def sample_tokens(checkpoint: Checkpoint, count: int, text: str | None = None) -> list[int]:
    text = text or "\n".join(topics[name] for name in sorted(topics))
    return checkpoint.tokenizer.encode(text, add_special_tokens=False)[:count]
