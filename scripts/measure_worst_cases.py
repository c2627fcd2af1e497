"""Speculation where it should not pay: wrong drafters, and a long context.

python scripts/measure_worst_cases.py [--quantize int8]
"""

import argparse

import jax.numpy as jnp
from sample_text import sample_tokens

import specjax
from specjax.checkpoints.checkpoint import Checkpoint
from specjax.drafters import DraftContext, Proposal
from specjax.drafters.draft_model import DraftModel
from specjax.models.loading.load import load_model
from specjax.models.loading.precision import Precision
from specjax.ops.platforms.select import choose_platform


class WrongDrafter(specjax.Drafter):
    """Costs nothing, and fills the whole shape."""

    def propose(self, state: None, context: DraftContext) -> tuple[Proposal, None]:
        shape = len(context.sequences.lengths), context.shape.size - 1
        return Proposal(context.tree(jnp.full(shape, 7))), state


class WrongModel(DraftModel):
    """As costly and as confident as a real draft model."""

    name = "WrongModel"

    def propose(self, state: tuple, context: DraftContext) -> tuple[Proposal, tuple]:
        proposal, state = super().propose(state, context)
        return proposal._replace(
            tree=proposal.tree.replace(tokens=proposal.tree.tokens ^ 1024)
        ), state


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantize")
    parser.add_argument("--context", type=int, default=4000)
    arguments = parser.parse_args()
    options = {"quantize": arguments.quantize, "ignore_eos": True}

    precision = Precision.from_options(vars(arguments))
    small = load_model(Checkpoint(arguments.draft_model), choose_platform("auto"), precision)
    question = ["Why do we have seasons?", "Tell me a story.", "How is bread made?"]
    print(
        specjax.bench(
            arguments.model, question, drafters=[WrongDrafter(), WrongModel(small)], **options
        )
    )
    long = sample_tokens(Checkpoint(arguments.model), arguments.context)
    print(specjax.bench(arguments.model, [long], temperatures=1, **options))


if __name__ == "__main__":
    main()
