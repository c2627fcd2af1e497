"""Calls a rule, which may be a user's code: gives it what it asks for, and checks its result."""

import dataclasses
from typing import Any

import jax.numpy as jnp

from specjax.core.arrays import NO_TOKEN, all_finite, any_true, either, first_true, take
from specjax.core.tree_shape import DynamicTree, GrownShape, Shape, TreeShape
from specjax.rules.protocol import AcceptResult, Rule, RuleContext
from specjax.utils.errors import OptionError, show


def check_rule_fits(rule: Rule, shape: Shape | DynamicTree | None) -> None:
    """Refuses a draft shape that the rule cannot verify."""
    is_chain = isinstance(shape, TreeShape) and shape.is_chain
    if rule.chains_only and shape is not None and not is_chain:
        raise OptionError(
            f"The rule {rule.name!r} verifies chains only. Use num_speculative_tokens, or another "
            "rule."
        )
    if rule.needs_probabilities and isinstance(shape, DynamicTree | GrownShape):
        raise _no_probabilities(rule)
    if rule.needs_every_rank and isinstance(shape, TreeShape) and shape.skips_ranks:
        raise OptionError(
            f"The rule {rule.name!r} needs each node's children to have the ranks 0, 1, 2... with "
            "none left out. Change the tree, or use acceptance='match'."
        )


def _no_probabilities(rule: Rule) -> OptionError:
    return OptionError(
        f"The rule {rule.name!r} needs the probabilities of sampled drafts. Lookup and dynamic "
        "trees have none. Give a drafter with logits, and a chain or a static tree."
    )


def accept(rule: Rule, context: RuleContext) -> AcceptResult:
    tree = context.tree
    if rule.chains_only:  # a drafter may branch although its shape does not
        tree = tree.cut_at(tree.parents != jnp.arange(tree.size) - 1)
        context = dataclasses.replace(context, tree=tree)
    if rule.needs_probabilities and context.draft_probabilities is None:
        if tree.size > 1:
            raise _no_probabilities(rule)
        context = dataclasses.replace(context, draft_probabilities=jnp.zeros_like(context.logits))
    result = _checked_form(rule, rule.accept(context), len(tree.count))
    if rule.reproduces_plain:  # its tokens are the sampler's own, which need no repair
        return result
    return _repair(result, context)


def _checked_form(rule: Rule, given: object, batch: int) -> AcceptResult:
    arrays = given if isinstance(given, tuple | list) else (given,)
    forms: list[Any] = [
        (getattr(each, "shape", None), getattr(each, "dtype", None)) for each in arrays
    ]
    if len(forms) != 2 or not all(
        shape == (batch,) and jnp.issubdtype(dtype, jnp.integer) for shape, dtype in forms
    ):
        raise OptionError(
            f"{type(rule).__name__}.accept must return (node, token), two arrays of integers of "
            f"the shape ({batch},), but returned {show(given)}."
        )
    return AcceptResult(*(jnp.asarray(each, jnp.int32) for each in arrays))


def _repair(result: AcceptResult, context: RuleContext) -> AcceptResult:
    """Ends the answer with an error where logits are not finite, or the result does not exist."""
    tree = context.tree
    node, token = result
    is_in_tree = (node >= 0) & (node < tree.count)
    is_valid = is_in_tree & (token >= 0) & (token < context.logits.shape[-1])
    node = jnp.where(is_in_tree, node, 0)
    is_broken = take(tree.ancestors, node) & ~all_finite(context.logits)
    has_broken = any_true(is_broken)
    return AcceptResult(
        node=jnp.where(has_broken, first_true(is_broken), node),
        token=jnp.where(either(has_broken, ~is_valid), NO_TOKEN, token),
    )
