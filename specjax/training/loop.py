"""The training loop, with the checkpoints from which it resumes."""

import logging
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp

from specjax.training.batches import Batches
from specjax.training.metrics import Metrics
from specjax.training.record import CHECKPOINTS
from specjax.training.steps import Learner, Steps
from specjax.utils.errors import CheckpointError, SpecjaxError, summary
from specjax.utils.progress import progress_bar

logger = logging.getLogger("specjax")

SAVE_SECONDS = 60
EVALUATE_EVERY = 5  # checkpoints
_WARM_UP_STEPS = 20
_COOL_DOWN = 0.6  # the last share of the budget, over which the learning rate falls to 0
_BAR = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"


class Budget(NamedTuple):
    """Training ends when it reaches either limit."""

    steps: int
    seconds: float

    def used(self, step: int, seconds: float) -> float:
        """Returns the share that is spent. However late it starts, a run takes one step."""
        if step == 0:
            return 0
        return max(step / self.steps, seconds / self.seconds)


def warm_up_and_cool_down(step: int, used: float) -> float:
    """Returns the factor for the learning rate.

    It follows the `used` share of the budget, so that a run that ends by the time limit cools down
    too.
    """
    return min((step + 1) / _WARM_UP_STEPS, 1, (1 - used) / _COOL_DOWN)


def run_loop(
    steps: Steps,
    batches: Batches,
    budget: Budget,
    schedule: Callable[[int, float], float],
    folder: Path,
) -> tuple[Learner, list[float]]:
    """Trains until the budget is spent. Returns the learner and its held-out acceptance.

    The checkpoints and the metrics go into `folder`.
    """
    options = ocp.CheckpointManagerOptions(
        max_to_keep=1, enable_async_checkpointing=False, cleanup_tmp_directories=True
    )
    with ocp.CheckpointManager(folder / CHECKPOINTS, options=options) as manager:
        step, seconds, learner = _restore(manager, steps.first_learner())
        metrics = Metrics(folder, step)
        acceptance: list[float] = []
        began = time.monotonic() - seconds
        saved = seconds
        saves = 0
        lessons = batches.training(step)
        lesson = next(lessons)
        used = budget.used(step, seconds)
        if used >= 1:
            logger.info("This run is finished. Raise epochs or max_minutes to train it further.")
        with progress_bar("Training", 1, initial=min(used, 1), bar_format=_BAR, smoothing=0) as bar:
            while used < 1:
                factor = schedule(step, used)
                learner, loss = steps.train(learner, lesson, step, factor)
                lesson = next(lessons)  # read while the devices work
                step += 1
                if not math.isfinite(loss):
                    raise SpecjaxError(
                        f"Training diverged at step {step}. Lower the learning rate, and run it "
                        "again: it resumes from its last checkpoint, if any."
                    )
                seconds = time.monotonic() - began
                used = budget.used(step, seconds)
                epoch = step / batches.steps_per_epoch
                row = {"step": step, "seconds": seconds, "epoch": epoch, "loss": float(loss)}
                row["learning_rate_factor"] = factor
                is_due = used >= 1 or seconds - saved > SAVE_SECONDS
                if is_due and (used >= 1 or saves % EVALUATE_EVERY == 0):
                    acceptance = steps.acceptance(learner, batches.held_out())
                    metrics.add(**row, acceptance_by_depth=acceptance)
                else:
                    metrics.add(**row)
                if is_due:
                    metrics.flush()
                    _save(manager, step, seconds, learner)
                    saved = seconds
                    saves += 1
                status = f"epoch {epoch:.2f}, loss {loss:.3f}{_shown(acceptance)}"
                bar.set_postfix_str(status, refresh=False)
                bar.update(min(used, 1) - bar.n)
    metrics.plot()
    return learner, acceptance or steps.acceptance(learner, batches.held_out())


def _shown(acceptance: list[float]) -> str:
    shares = " ".join(f"{100 * share:.0f}%" for share in acceptance)
    return shares and f", held-out acceptance {shares}"


def _stored(learner: Learner, seconds: float) -> dict[str, object]:
    """Stores the optimiser's arrays by index, since optax may rename its states' fields."""
    return {
        "weights": learner.weights,
        "optimizer": jax.tree.leaves(learner.optimizer),
        "seconds": np.array(seconds),
    }


def _save(manager: ocp.CheckpointManager, step: int, seconds: float, learner: Learner) -> None:
    try:
        manager.save(step, args=ocp.args.StandardSave(_stored(learner, seconds)))
    except (OSError, ValueError) as error:
        raise SpecjaxError(
            f"A checkpoint cannot be written to {manager.directory} ({summary(error)}). Check the "
            "free space; the same command resumes from the last one."
        ) from error


def _restore(manager: ocp.CheckpointManager, initial: Learner) -> tuple[int, float, Learner]:
    """Returns the step, the seconds spent and the learner of the latest checkpoint, if any."""
    if (step := manager.latest_step()) is None:
        return 0, 0.0, initial
    try:
        found = manager.restore(step, args=ocp.args.StandardRestore(_stored(initial, 0.0)))
    except Exception as error:  # orbax passes on its storage's errors as they come
        raise CheckpointError(
            f"The checkpoint in {manager.directory} does not load ({summary(error)}). Resume with "
            "the same optimiser, or delete that folder to train from the start."
        ) from error
    optimizer = jax.tree.unflatten(jax.tree.structure(initial.optimizer), found["optimizer"])
    return step, float(found["seconds"]), Learner(found["weights"], optimizer)
