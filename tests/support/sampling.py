"""Sampling as it is usually written, with sorts and in float64, and a test of fit."""

import numpy as np
from scipy import special, stats


def distribution(logits, prompt=(), answer=(), **options):
    get, logits = options.get, np.array(logits, np.float64)
    for token, bias in get("logit_bias", {}).items():
        logits[token] += bias
    for token in {*prompt, *answer}:
        logits[token] *= get("repetition_penalty", 1) ** (-1 if logits[token] > 0 else 1)
    for token in set(answer):
        logits[token] -= get("frequency_penalty", 0) * list(answer).count(token)
        logits[token] -= get("presence_penalty", 0)
    if len(answer) < get("min_new_tokens", 0):
        logits[list(get("stop_token_ids", ()))] = -np.inf
    if not get("temperature"):
        return np.eye(len(logits))[logits.argmax()]

    chances = special.softmax(logits / get("temperature"))
    chances[chances < get("min_p", 0) * chances.max()] = 0
    order = np.argsort(-chances)
    if get("top_k", 0) > 0:
        chances[order[get("top_k") :]] = 0
    before = np.cumsum(chances[order]) - chances[order]
    chances[order[before >= get("top_p", 2) * chances.sum()]] = 0
    return chances / chances.sum()


def fit(outcomes, chances):
    """The p-value of a chi-square test; rare outcomes are pooled, and impossible ones give 0."""
    chances = np.asarray(chances, np.float64)
    seen = np.bincount(outcomes, minlength=len(chances))
    expected = chances / chances.sum() * len(outcomes)
    if seen[chances == 0].any():
        return 0.0
    cells = np.where(expected < 5, -1, np.arange(len(chances)))
    pooled = [
        [v[cells == cell].sum() for cell in set(cells[chances > 0])] for v in (seen, expected)
    ]
    return stats.chisquare(*pooled).pvalue
