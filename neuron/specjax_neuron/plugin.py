"""The Neuron platform: XLA's kernels with no branches, checked and compiled at start-up."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from specjax.ops.api import AheadOfTime, Platform
from specjax.ops.platforms.select import choose_platform, xla_platform
from specjax.utils.errors import OptionError, show
from specjax_neuron import buckets, cores, offline, operations, overrides, settings

# A round reads its whole bucket, and the compiler caps a program's size.
USUAL_LENGTH, USUAL_SEQUENCES, MOST_ROWS = 4096, 4, 512


@dataclass(frozen=True)
class Neuron:
    simulated: bool

    translate = staticmethod(settings.translate)
    compile_offline = staticmethod(offline.compile_offline)

    def device(self, options: Mapping[str, Any]) -> Any:
        cores.check_environment()
        if not self.simulated:
            return cores.first_core()
        return cores.first_simulated(options.get("tensor_parallel"), options.get("data_parallel"))

    def platform(self, device: Any, options: Mapping[str, Any]) -> Platform:
        if (attention := options.get("attention", "auto")) not in ("auto", "xla"):
            raise OptionError(
                f"Neuron has only XLA's attention, but got attention={show(attention)}. "
                "Leave it out."
            )
        own = settings.own_options(options)
        prompts, tokens = (buckets.read_buckets(own, n) for n in (buckets.PROMPTS, buckets.TOKENS))
        length = max(tokens) if tokens else max(USUAL_LENGTH, 2 * max(prompts, default=0))
        override, host = own[overrides.NAME], None
        if overrides.samples_on_host(override):
            cores.host_device()
            host = choose_platform("cpu")
        where = "simulated on the CPU" if self.simulated else f"on {device.device_kind}"
        return dataclasses.replace(
            xla_platform(device, branches=False),
            description=f"Neuron programs {where}{', sampling on the host' if host else ''}",
            batch_buckets=(),
            chunk_buckets=(MOST_ROWS,),
            context_buckets=tokens,
            default_max_num_seqs=USUAL_SEQUENCES,
            overlaps=False,
            ahead_of_time=AheadOfTime(operations.check, prompts, length),
            max_chunks=1,
            mixes_prefill=False,
            sorts=False,
            trains=False,
            sampling_host=host,
            request_defaults=tuple(overrides.request_defaults(override).items()),
        )


HARDWARE, SIMULATOR = Neuron(simulated=False), Neuron(simulated=True)
