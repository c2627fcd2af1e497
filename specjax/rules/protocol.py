"""The `Rule` protocol: one pure function, traced into the round, and what it states of itself."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

from specjax.core.arrays import MASKED, any_true, first_max, take, to_probabilities
from specjax.core.noise import Stream, make_keys, uniform
from specjax.core.sequences import Sequences
from specjax.core.tree import Tree
from specjax.ops.api import Logits, Sampler
from specjax.utils.errors import OptionError

Distribution = Float[Array, "batch vocab"]
Distributions = Float[Array, "batch nodes vocab"]  # of the token after each node


class AcceptResult(NamedTuple):
    node: Int[Array, "batch"]  # the last accepted node; 0 if no draft was accepted
    token: Int[Array, "batch"]  # the target's token after it; NO_TOKEN if its logits are not finite


@dataclass(frozen=True)
class RuleContext:
    """What a rule may read in one round. Values at nodes that are not live may be anything."""

    tree: Tree
    logits: Logits  # the target's, before any sampling option
    sequences: Sequences
    sampler: Sampler
    # Each node's children were sampled from its row, in order and without replacement. None if the
    # drafts are fixed choices.
    draft_probabilities: Distributions | None = None

    @cached_property
    def target_probabilities(self) -> Distributions:
        """What plain decoding would sample from, after all options. One-hot at temperature 0."""
        scores = self.sampler.score(self.logits, self.tree, self.sequences)
        return to_probabilities(scores, self.sequences.sampling.temperature)

    def of_drafts(self, rows: Shaped[Array, "batch nodes vocab"]) -> Shaped[Array, "batch nodes"]:
        """For each node, the entry of its token in the row of its parent."""
        if rows is None:
            raise OptionError(
                "The rule reads draft_probabilities, but these drafts have none. State "
                "needs_probabilities, or handle None."
            )
        tree = self.tree
        return rows[jnp.arange(len(tree.count))[:, None], tree.parents, tree.tokens]

    def deepest(self, passes: Bool[Array, "batch nodes"]) -> Int[Array, "batch"]:
        """The first of the deepest nodes whose whole path `passes`. The root always does."""
        tree = self.tree
        fails = ~(passes & tree.live) & (jnp.arange(tree.size) > 0)
        is_reached = ~any_true(tree.ancestors & fails[:, None])
        return first_max(jnp.where(is_reached, tree.depths, -1).astype(jnp.float32))

    def at(self, node: Int[Array, "batch"], values: Array) -> Array:
        """Picks one node of each sequence from `values`, whose first axes are (batch, nodes)."""
        return take(values, node)

    def uniforms(self) -> Float[Array, "batch nodes"]:
        """A random number between 0 and 1 for each node.

        They are fresh in each round, since no two rounds of a sequence start at one length.
        """
        sequences = self.sequences
        keys = make_keys(sequences.sampling.seed, Stream.ACCEPT, sequences.lengths[:, None])
        return uniform(keys[:, 0], self.tree.size)

    def draw(self, distribution: Distribution) -> Int[Array, "batch"]:
        """Samples a token, or at temperature 0 takes the likeliest. A round has one such draw."""
        sequences = self.sequences
        keys = make_keys(sequences.sampling.seed, Stream.CORRECT, sequences.lengths[:, None])
        scores = jnp.where(distribution > 0, jnp.log(distribution), MASKED)
        live = sequences.active[:, None]
        temperature = sequences.sampling.temperature
        return self.sampler.pick(scores[:, None], live, temperature, keys, 1).tokens[:, 0, 0]


class Rule:
    """Decides which drafts are kept, and which token follows them. Its attributes are settings."""

    name = "Rule"  # in reports
    # Whether the tokens have exactly the target's distribution.
    lossless = False
    # Whether a seed gives plain decoding's own tokens, whatever is drafted. The engine may then
    # change the draft's shape at will, quantise the drafter, and let it share the target's noise.
    reproduces_plain = False
    # Whether `accept` reads `context.draft_probabilities`, which take time to compute.
    reads_probabilities = False
    # Whether it cannot do without them, so that drafts which are fixed choices must be refused.
    needs_probabilities = False
    # Whether it cannot verify a tree that branches.
    chains_only = False
    # Whether each node's children must have the ranks 0, 1, 2... with none left out.
    needs_every_rank = False

    def __init_subclass__(cls) -> None:
        """What was claimed of one `accept` does not hold for another."""
        own = vars(cls)
        cls.name = own.get("name", cls.__name__)
        if "accept" in own:
            cls.lossless = own.get("lossless", False)
            cls.reproduces_plain = own.get("reproduces_plain", False)

    @property
    def gets_probabilities(self) -> bool:
        return self.reads_probabilities or self.needs_probabilities

    def accept(self, context: RuleContext) -> tuple[Int[Array, "batch"], Int[Array, "batch"]]:
        """Returns the last accepted node of each tree, or 0, and the token that follows it."""
        raise OptionError(f"{type(self).__name__} must define accept(context).")

    def __repr__(self) -> str:
        own = {name: value for name, value in vars(self).items() if name != "name"}
        settings = ", ".join(f"{name}={value!r}" for name, value in own.items())
        return f"{self.name}({settings})" if settings else self.name
