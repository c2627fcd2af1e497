"""Encodes the images of prompts, and hands their rows to each chunk of the prefill."""

from collections.abc import Sequence

import numpy as np

from specjax.core.parallel.devices import Devices
from specjax.engine.runner.programs import Programs
from specjax.engine.scheduling.kv_cache_manager import RunningRequest
from specjax.models.target import ImageEmbeddings


def pictured(
    programs: Programs, devices: Devices, leases: Sequence[RunningRequest], rows: int
) -> ImageEmbeddings | None:
    """Takes at most one lease for each replica."""
    if programs.vision is None:
        return None
    _encode(programs, devices, leases)
    chunks = [programs.blank_pictured(rows) for _ in range(devices.replicas)]
    for lease in leases:
        if lease.image_rows is not None and (chunk := chunks[lease.replica]):
            own = lease.image_rows[lease.cached : lease.cached + rows]
            chunk.states[0, : len(own)], chunk.where[0, : len(own)] = own, True
            if lease.cached + rows >= len(lease.image_rows):
                lease.image_rows = None
    return devices.shard_inputs(chunks)


def _encode(programs: Programs, devices: Devices, leases: Sequence[RunningRequest]) -> None:
    """An image whose pages are all shared with an earlier prompt is never encoded."""
    due = {
        lease: picture
        for lease in leases
        if (picture := lease.generation.picture)
        and lease.image_rows is None
        and lease.cached < picture.rows
    }
    assert programs.vision
    for bucket in sorted({picture.bucket for picture in due.values()}):
        alike = {lease: picture for lease, picture in due.items() if picture.bucket == bucket}
        pages = [programs.blank_image(bucket)] * devices.replicas
        for lease, picture in alike.items():
            pages[lease.replica] = programs.vision.arrange(picture.pixels(), bucket)
        found = devices.fetch([programs.encoder(bucket)(devices.shard_inputs(pages))])
        for lease, picture in alike.items():
            lease.image_rows = np.asarray(found[lease.replica][0])[: picture.rows]
