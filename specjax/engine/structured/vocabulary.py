"""Describes a model's tokenizer to llguidance."""

import json
from typing import TYPE_CHECKING, Any

from specjax.checkpoints.tokenizer import Tokenizer
from specjax.utils.errors import CheckpointError, summary

if TYPE_CHECKING:
    from llguidance import LLTokenizer


def load_vocabulary(
    tokenizer: Tokenizer, vocab_size: int, eos_id: int
) -> tuple["LLTokenizer", dict[str, int]]:
    """Also returns the ids of the control tokens, which no text of a grammar matches, by text."""
    import llguidance

    description = tokenizer.describe()
    control_ids = {
        token["content"]: token["id"] for token in description["added_tokens"] if _is_control(token)
    }
    _hide_spellings(description, control_ids)
    if (description["decoder"] or {}).get("type") == "Metaspace":  # llguidance knows it only so
        space = {"String": description["decoder"]["replacement"]}
        steps = [{"type": "Replace", "pattern": space, "content": " "}, {"type": "ByteFallback"}]
        description["decoder"] = {"type": "Sequence", "decoders": steps}
    size = max(vocab_size, 1 + max(tokenizer.vocabulary().values()))
    try:
        return llguidance.LLTokenizer(json.dumps(description), size, eos_id), control_ids
    except ValueError as error:
        raise CheckpointError(
            f"Grammars do not work with this model's tokenizer ({summary(error)})."
        ) from error


def _is_control(token: dict[str, Any]) -> bool:
    """By llguidance's rule."""
    return token["special"] or (token["content"][:1], token["content"][-1:]) == ("<", ">")


def _hide_spellings(description: dict[str, Any], control_ids: dict[str, int]) -> None:
    """Renames the control tokens.

    Otherwise forced text that spells one would be tokenized as that token, which the matcher then
    refuses. U+FDD0 is a non-character.
    """
    names = {text: f"<\ufdd0{token}>" for text, token in control_ids.items()}
    for token in description["added_tokens"]:
        token["content"] = names.get(token["content"], token["content"])
    model = description["model"]
    if model["type"] == "Unigram":
        model["vocab"] = [(names.get(piece, piece), score) for piece, score in model["vocab"]]
        return
    model["vocab"] = {names.get(piece, piece): token for piece, token in model["vocab"].items()}
    model["unk_token"] = names.get(model["unk_token"], model["unk_token"])
    merges = model.get("merges", ())
    model["merges"] = [pair for pair in merges if names.keys().isdisjoint((*pair, "".join(pair)))]
