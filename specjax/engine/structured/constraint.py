"""Follows one answer through its grammar, and says which tokens may come next."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from specjax.decode.constraints import WORD_BITS

if TYPE_CHECKING:
    from llguidance import LLMatcher


class CompiledGrammar(NamedTuple):
    start: "LLMatcher"  # is only ever copied
    eos_id: int  # the token with which the matcher marks a complete text
    vocab_size: int  # the model's, which may be less than the matcher's


def allows(mask: np.ndarray, token: int) -> bool:
    word, bit = divmod(token, WORD_BITS)
    return bool(int(mask[word]) >> bit & 1)


def only_token(mask: np.ndarray) -> int | None:
    """The token that the mask allows, if it allows exactly one."""
    if np.count_nonzero(mask) != 1:
        return None
    word = int(mask.argmax())
    bits = int(mask[word])
    return word * WORD_BITS + bits.bit_length() - 1 if bits.bit_count() == 1 else None


class Constraint:
    """Each call is given the answer so far, which only ever grows, and never has a stop token.

    So chunks of a prompt, pre-emption and resuming need no care.
    """

    def __init__(self, grammar: CompiledGrammar, stop_ids: Sequence[int]) -> None:
        self._grammar = grammar
        self.stop_ids = frozenset(stop_ids)
        self.error: str | None = None
        self.release()

    def release(self) -> None:
        """Frees the matcher. A request holds one only while it runs."""
        self._matcher: LLMatcher | None = None
        # The matcher has consumed this many tokens of the answer, and then these drafts.
        self._answer_length = 0
        self._drafts: Sequence[int] = ()

    def num_forced_tokens(self, answer: Sequence[int]) -> int:
        return len(self._matcher_after(answer, ()).compute_ff_tokens())

    def mask_after(self, answer: Sequence[int], drafts: Sequence[int]) -> np.ndarray | None:
        """None if the grammar fails there. That is an `error` only if there are no `drafts`."""
        matcher = self._matcher_after(answer, drafts)
        mask = self._mask(matcher)
        if not matcher.is_error() and mask.any():
            return mask
        if not drafts:
            reason = matcher.get_error().partition("\n")[0] or "it allows no token here"
            self.error = f"The grammar failed after {len(answer)} tokens ({reason}). Simplify it."
        self.release()  # a matcher never leaves its error
        return None

    def _mask(self, matcher: "LLMatcher") -> np.ndarray:
        """The request's own stop tokens take the place of the matcher's."""
        grammar = self._grammar
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint32).copy()
        word, bit = divmod(grammar.eos_id, WORD_BITS)
        mask[word] &= ~np.uint32(1 << bit)
        if matcher.is_accepting():
            for token in self.stop_ids:
                mask[token // WORD_BITS] |= np.uint32(1 << token % WORD_BITS)
        mask = mask[: -(-grammar.vocab_size // WORD_BITS)]
        mask[-1] &= ~np.uint32(0) >> np.uint32(-grammar.vocab_size % WORD_BITS)
        return mask

    def _matcher_after(self, answer: Sequence[int], drafts: Sequence[int]) -> "LLMatcher":
        wanted = [*answer[self._answer_length :], *drafts]
        kept = 0
        for held, token in zip(self._drafts, wanted, strict=False):
            if held != token:
                break
            kept += 1
        surplus = len(self._drafts) - kept
        matcher = self._matcher
        # Some of Lark's attributes, such as max_tokens, rule out a rollback.
        if matcher is None or (surplus and not matcher.rollback(surplus)):
            matcher = self._grammar.start.deep_copy()
            wanted = [*answer, *drafts]
            kept = 0
        if wanted[kept:]:
            matcher.consume_tokens(wanted[kept:])
        self._matcher = matcher
        self._answer_length = len(answer)
        self._drafts = drafts
        return matcher
