"""Whether each rank holds all learned tables, or a slice of them."""

from dataclasses import replace

from heddle.data.placement import HOST
from heddle.engine import devices
from heddle.engine.memory import MemoryEstimate
from heddle.runtime.errors import HeddleError
from heddle.runtime.ranks import ALONE, Ranks
from heddle.runtime.terminal import silenced
from heddle.settings import Settings

_NOWHERE, _ON_HOST, _ON_GPU = range(3)


def choose_holders(
    settings: Settings, estimate: MemoryEstimate, ranks: Ranks
) -> tuple[Ranks, MemoryEstimate]:
    """The ranks among which each table is divided, `ALONE` for replicas, and the estimate then.

    `auto` shards where some host has no room for replicas, or where only slices fit on the GPUs.
    """
    if ranks.size == 1 or settings.devices.tables == "replicated":
        return ALONE, estimate
    sliced = replace(estimate, tables=estimate.tables // ranks.size)
    if settings.devices.tables == "auto":
        of_replicas, of_slices = (_place(settings, option, ranks) for option in (estimate, sliced))
        if of_replicas >= max(of_slices, _ON_HOST):
            return ALONE, estimate
    return ranks, sliced


def _place(settings: Settings, estimate: MemoryEstimate, ranks: Ranks) -> int:
    """Where the tables would lie, on the host that has the least room."""
    roomy = replace(estimate, tables=int(estimate.tables / devices.COMFORTABLE))
    try:
        with silenced(devices.log):
            placement = devices.choose_placement(
                settings.devices, roomy, settings.trainer.precision, ranks
            )
        place = _ON_HOST if placement.features == HOST else _ON_GPU
    except HeddleError:
        place = _NOWHERE
    return min(ranks.gather(place))
