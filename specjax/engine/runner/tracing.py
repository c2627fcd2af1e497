"""Fetches a round's trees for the requests that keep a trace."""

import numpy as np

from specjax.core.parallel.devices import Devices
from specjax.decode.round import Drafted, RoundOutput
from specjax.engine.outputs.results import TracedRound
from specjax.engine.runner.program_keys import Kind, ProgramKey
from specjax.engine.runner.programs import Programs
from specjax.engine.scheduling.batch import ScheduledRound


class PendingTrace:
    """`drafted` is None for a round of plain decoding."""

    def __init__(
        self,
        programs: Programs,
        devices: Devices,
        round: ScheduledRound,
        drafted: Drafted | None,
        output: RoundOutput,
    ) -> None:
        arrays = [output.tree.tokens, output.tree.parents]
        if drafted:
            program = programs[ProgramKey(Kind.TRACE, round.context, round.size, round.plan.shape)]
            arrays.append(program(drafted.sequences, output.tree, output.logits))
            if drafted.proposal.confidences is not None:
                arrays.append(drafted.proposal.confidences)
        self._fetched = devices.fetch(arrays)

    def read(self, replica: int, row: int, nodes: int, is_constrained: bool) -> TracedRound:
        """A grammar rebuilds its tree, to which the drafter's confidences then do not apply."""
        tokens, parents, *scores = (
            np.asarray(array)[row, :nodes].tolist() for array in self._fetched[replica]
        )
        probabilities, *confidences = ([1.0, *each[1:]] for each in scores or [[]])
        stated = confidences[0] if confidences and not is_constrained else None
        return TracedRound(tokens, parents, stated, probabilities, path=[], new_tokens=[])
