"""The Neuron platform: XLA's kernels without control flow, checked and compiled at start-up."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from specjax.ops.api import AheadOfTime, Platform
from specjax.ops.platforms.select import choose_platform, xla_platform
from specjax.utils.errors import OptionError, show
from specjax_neuron import buckets, chips, cores, offline, operations, overrides, settings
from specjax_neuron.kernels import NeuronKernels

# The defaults are small, since a round reads the KV cache of its whole context bucket, and the
# compiler limits a program's size.
USUAL_LENGTH = 4096
USUAL_SEQUENCES = 4
MOST_ROWS = 512  # tokens in one chunk of prefill


@dataclass(frozen=True)
class Neuron:
    simulated: bool

    option_names = settings.OPTIONS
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
        neuron_options = settings.own_options(options)
        prompt_buckets = buckets.read_buckets(neuron_options, buckets.PROMPTS)
        token_buckets = buckets.read_buckets(neuron_options, buckets.TOKENS)
        if token_buckets:
            length = max(token_buckets)
        else:
            length = max(USUAL_LENGTH, 2 * max(prompt_buckets, default=0))
        override = neuron_options[overrides.NAME]
        host = None
        if overrides.samples_on_host(override):
            cores.host_device()  # raises if JAX has no CPU back end
            host = choose_platform("cpu")
        where = "simulated on the CPU" if self.simulated else f"on {device.device_kind}"
        check_layout = partial(cores.check_layout, mesh_sizes=chips.mesh_sizes(device))
        return dataclasses.replace(
            xla_platform(device, branches=False),
            description=f"Neuron programs {where}{', sampling on the host' if host else ''}",
            kernels=NeuronKernels(),
            batch_buckets=(),
            chunk_buckets=(MOST_ROWS,),
            context_buckets=token_buckets,
            default_max_num_seqs=USUAL_SEQUENCES,
            overlaps=False,
            ahead_of_time=AheadOfTime(operations.check, check_layout, prompt_buckets, length),
            max_chunks=1,
            mixes_prefill=False,
            sorts=False,
            trains=False,
            sampling_host=host,
            device_memory=chips.core_memory(device),
            request_defaults=tuple(overrides.request_defaults(override).items()),
        )


HARDWARE = Neuron(simulated=False)
SIMULATOR = Neuron(simulated=True)
