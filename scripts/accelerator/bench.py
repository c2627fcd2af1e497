"""What every part works with: the platforms that it compares, its clock and its figures."""

import argparse
import contextlib
import dataclasses
import functools
import logging
import math
import platform as python_platform
import statistics
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

from accelerator import shapes
from accelerator.figures import Figures
from specjax.jobs.compile.chips import CHIPS
from specjax.ops.api import Platform
from specjax.ops.platforms.select import platform_for
from specjax.utils.errors import SpecjaxError, summary
from specjax.utils.system import usable_cores

OURS = "specjax"
XLA = "XLA's path"
PEER = "transformers"
TARGET = "target on an H100"

Timer = Callable[[], float]  # runs something once, and returns its figure

# Memory bandwidth in bytes a second, by device kind.
_PEAKS = {chip.device_kind: chip.bandwidth for chip in CHIPS.values() if chip.platform == "tpu"}
_PEAKS |= {
    "NVIDIA H100 80GB HBM3": CHIPS["cuda"].bandwidth,
    "NVIDIA H200": CHIPS["cuda-h200"].bandwidth,
    "NVIDIA A100-SXM4-80GB": CHIPS["cuda-a100"].bandwidth,
    "NVIDIA B200": CHIPS["cuda-b200"].bandwidth,
}
_SPARE_SECONDS = 30  # for the imports before a part, and for its ending


class _LossRecorder(logging.Handler):
    """A kernel may give way while any program is traced, long after its engine was described."""

    def __init__(self, bench: "Bench") -> None:
        super().__init__(logging.WARNING)
        self._bench = bench

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        print(message, file=sys.stderr)
        if message.startswith("Using XLA's"):
            self._bench.record("Gave way", message.partition(" in place of")[0], message)


class Bench:
    """Starts no JAX back end until a platform is asked for, since that takes the GPU's memory."""

    def __init__(self, arguments: argparse.Namespace, part: str) -> None:
        self.is_rehearsal: bool = arguments.rehearse
        self.size = shapes.TINY if self.is_rehearsal else shapes.FULL
        self.has_failed = False
        self.arguments = arguments
        self._part = part
        self._figures = Figures(arguments.output)
        self._began = time.monotonic()
        self._lock = threading.Lock()
        logging.getLogger("specjax").addHandler(_LossRecorder(self))

    def new_folder(self) -> Path:
        """It is removed when the part ends."""
        return Path(tempfile.mkdtemp(dir=self.arguments.scratch))

    @property
    def seconds_left(self) -> float:
        return 60 * self.arguments.minutes - _SPARE_SECONDS - (time.monotonic() - self._began)

    @functools.cached_property
    def machine(self) -> dict[str, Any]:
        return self._figures.read()["machine"]

    @property
    def peak(self) -> float:
        """The memory bandwidth of the devices together, in bytes a second."""
        return self.machine["peak GB/s"] * 1e9 * self.arguments.tensor_parallel

    def engine_options(self, contender: str) -> dict[str, Any]:
        options = {"tensor_parallel": self.arguments.tensor_parallel, "data_parallel": 1}
        if contender == XLA:
            return options | {"attention": "xla"}
        if self.arguments.interpret:
            return options | {"attention": f"interpret-{self.arguments.interpret}"}
        return options | ({"platform": "reference"} if self.is_rehearsal else {})

    def platform(self, contender: str) -> Platform:
        """A new one at each call, with no verdicts on its kernels yet."""
        platform = platform_for(self.engine_options(contender))
        if self.is_rehearsal:
            return dataclasses.replace(
                platform, batch_buckets=(), max_chunks=1, mixes_prefill=False
            )
        return platform

    def describe_machine(self) -> None:
        try:
            platform = self.platform(OURS)
        except SpecjaxError as error:
            sys.exit(str(error))
        device = platform.device
        needs_chip = not self.is_rehearsal and self.arguments.parts != ["rounds"]
        if device.platform == "cpu" and needs_chip:
            sys.exit("JAX finds no GPU or TPU. Without one, try the script with --rehearse.")
        peak = self.arguments.peak or _PEAKS.get(device.device_kind, 0) / 1e9
        if not peak and needs_chip:
            sys.exit(f"Give the memory bandwidth of {device.device_kind} with --peak.")
        machine = {
            "device": device.device_kind,
            "back end": device.platform,
            "runtime": device.client.platform_version,
            "kernels": platform.description,
            "peak GB/s": peak or 1.0,
            "cores": usable_cores(),
            "Python": python_platform.python_version(),
            "JAX": jax.__version__,
            "rehearsal": self.is_rehearsal,
            "date": time.strftime("%Y-%m-%d"),
        }
        self._figures.set_machine(machine)
        print("; ".join(f"{name}: {value}" for name, value in machine.items()), flush=True)

    def record(self, what: str, contender: str, value: Any, shown: bool = True) -> None:
        """A later value for the same figure replaces the earlier one."""
        if isinstance(value, float):
            value = float(f"{value:.5g}") if math.isfinite(value) else str(value)
        with self._lock:
            self._figures.set(self._part, what, contender, value)
            if shown:
                print(f"{what} | {contender} | {value}", flush=True)

    def fail(self, what: str, contender: str, reason: str) -> None:
        """Only a failure of specjax's own counts against the part."""
        self.record(what, contender, f"FAILED: {reason}")
        self.has_failed |= contender.startswith((OURS, XLA))

    @contextlib.contextmanager
    def attempt(self, what: str, contender: str) -> Iterator[None]:
        """Records an error as the figure, and lets the part go on."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.fail(what, contender, summary(error))

    def compare(
        self, what: str, contenders: Mapping[str, Callable[[], Timer]], repeats: int | None = None
    ) -> dict[str, float]:
        """Prepares each contender's timer, runs the timers in turn, and returns their medians.

        Each is recorded as soon as it has run once, in case a later one takes all the time left.
        """
        timers = {}
        first_values = {}
        turn_seconds = 0.0
        for name, prepare in contenders.items():
            with self.attempt(what, name):
                timer = prepare()
                began = time.monotonic()
                first_values[name] = timer()
                turn_seconds += time.monotonic() - began
                self.record(what, name, first_values[name], shown=False)
                timers[name] = timer

        samples: dict[str, list[float]] = {name: [] for name in timers}
        for _ in range(repeats or self.size.repeats):
            if turn_seconds > self.seconds_left:
                break
            for name, timer in timers.items():
                with self.attempt(what, name):
                    samples[name].append(timer())
        medians = {
            name: statistics.median(each or [first_values[name]]) for name, each in samples.items()
        }
        for name, median in medians.items():
            self.record(what, name, median)
            self.record(f"{what}, each turn", name, samples[name], shown=False)
        return medians
