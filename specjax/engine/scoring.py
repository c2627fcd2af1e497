"""Scores continuations of a context. They are prompts, which share it through the prefix cache."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from specjax.engine.inputs.options import Options
from specjax.engine.inputs.prompts import PromptEncoder, Request, is_chat
from specjax.engine.outputs.results import Result, succeeded
from specjax.utils.errors import PromptError, show


@dataclass(frozen=True)
class Score:
    """Of one continuation."""

    logprob: float  # the sum of `logprobs`
    is_greedy: bool  # whether each of its tokens was the likeliest
    token_ids: list[int]
    logprobs: list[float]


class ScoredText(NamedTuple):
    tokens: list[int]
    context_length: int


def encode_continuations(
    encoder: PromptEncoder, context: Any, continuations: Any, options: Options
) -> list[ScoredText]:
    """Plain texts are tokenized joined, as the model would meet them.

    If a token then spans the joint of any, all are scored from before that token, so that their
    scores can be compared.
    """
    if not isinstance(continuations, list | tuple):
        raise PromptError(f"continuations must be a list, but got {show(continuations)}.")
    if isinstance(context, Request):
        raise PromptError("A context is not a Request. Give its prompt, and its options beside it.")
    context_tokens = encoder.encode(context, options)
    # A context of one token may have none left if a continuation merges with it.
    joins = isinstance(context, str) and not is_chat(context, options) and len(context_tokens) > 1
    texts = []
    for each in continuations:
        if not isinstance(each, str | list | tuple) or not each:
            raise PromptError(
                f"A continuation is a text or token ids, and is not empty, but got {show(each)}."
            )
        if isinstance(each, str) and joins:
            texts.append(encoder.encode(context + each, options))
        elif isinstance(each, str):
            texts.append(context_tokens + encoder.encode_text(each, add_special_tokens=False))
        else:
            texts.append([*context_tokens, *each])

    columns = zip(context_tokens, *(text[:-1] for text in texts), strict=False)
    shared = itertools.takewhile(lambda column: all(t == column[0] for t in column), columns)
    length = len(list(shared))
    if length == 0:
        raise PromptError("The context must keep a token of its own. Make it longer.")
    return [ScoredText(text, length) for text in texts]


def read_score(result: Result, context_length: int) -> Score:
    tokens = result.prompt_token_ids[context_length:]
    entries: Sequence[Any] = (succeeded(result).prompt_logprobs or [])[context_length:]
    logprobs = [entry.logprob for entry in entries]
    is_greedy = all(token in entry.top for token, entry in zip(tokens, entries, strict=True))
    return Score(sum(logprobs), is_greedy, tokens, logprobs)
