"""Times speculation where it should not pay: with wrong drafters, cold, and on a long context.

    python scripts/measure_worst_cases.py [--quantize int8]

Each case is timed against plain decoding, as in `specjax bench`.
"""

import argparse

import jax.numpy as jnp
from sample_text import sample_tokens

import specjax
from specjax.checkpoints.checkpoint import Checkpoint
from specjax.drafters import DraftContext, Proposal
from specjax.drafters.draft_model import DraftModel, DraftModelState
from specjax.models.loading.load import load_model
from specjax.models.loading.precision import Precision
from specjax.ops.platforms.select import choose_platform


class WrongDrafter(specjax.Drafter):
    """Proposes one fixed token at every node, so it costs nothing and is nearly always wrong."""

    def propose(self, state: None, context: DraftContext) -> tuple[Proposal, None]:
        shape = len(context.sequences.lengths), context.shape.size - 1
        return Proposal(context.tree(jnp.full(shape, 7))), state


class WrongModel(DraftModel):
    """A draft model whose tokens are spoiled, so it is wrong but keeps its cost and confidence."""

    name = "WrongModel"

    def propose(
        self, state: DraftModelState, context: DraftContext
    ) -> tuple[Proposal, DraftModelState]:
        proposal, state = super().propose(state, context)
        wrong_tree = proposal.tree.replace(tokens=proposal.tree.tokens ^ 1024)
        return proposal._replace(tree=wrong_tree), state


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantize")
    parser.add_argument("--context", type=int, default=4000)
    arguments = parser.parse_args()
    options = {"quantize": arguments.quantize, "ignore_eos": True}

    precision = Precision.from_options(vars(arguments))
    draft_model = load_model(Checkpoint(arguments.draft_model), choose_platform("auto"), precision)
    drafters = [WrongDrafter(), WrongModel(draft_model)]
    questions = ["Why do we have seasons?", "Tell me a story.", "How is bread made?"]
    print(specjax.bench(arguments.model, questions, drafters=drafters, **options))

    # Each cell of a benchmark starts cold, so these are all first requests.
    for question in questions:
        print(specjax.bench(arguments.model, [question], temperatures=[0, 1], **options))

    long_prompt = sample_tokens(Checkpoint(arguments.model), arguments.context)
    print(specjax.bench(arguments.model, [long_prompt], temperatures=1, **options))


if __name__ == "__main__":
    main()
