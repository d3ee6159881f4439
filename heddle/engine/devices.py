"""From the `devices` settings and a memory estimate to a placement, or a refusal."""

import gc
import logging
import os
from typing import NamedTuple

import torch

from heddle.data.placement import HOST, DeviceSettings, Placement
from heddle.engine.memory import MemoryEstimate
from heddle.engine.out_of_memory import ADVICE
from heddle.ops.dispatch import gpu_kernels
from heddle.ops.matmul import choose_backend
from heddle.runtime.errors import HeddleError
from heddle.runtime.host import memory_limit, size
from heddle.runtime.ranks import Ranks

log = logging.getLogger(__name__)

# The share of free memory that `auto` fills, since the estimate is rough.
COMFORTABLE = 0.8


class Gpu(NamedTuple):
    device: torch.device
    free: int
    has_bf16: bool


def find_gpu(ranks: Ranks) -> Gpu | None:
    """This rank's own GPU, which becomes the current one."""
    if not torch.cuda.is_available():
        return None
    if torch.cuda.device_count() < ranks.local_size:
        raise HeddleError(
            f"{ranks.local_size} ranks on this host share {torch.cuda.device_count()} GPUs, and "
            "each needs its own. Lower --nproc-per-node, or add devices=cpu."
        )
    if ranks.size > 1:
        torch.cuda.set_device(ranks.local_rank)
    device = torch.device("cuda", torch.cuda.current_device())
    gc.collect()  # What an earlier run in this process has left in torch's cache is free too.
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return Gpu(device, torch.cuda.mem_get_info(device)[0] + cached, has_bf16)


def choose_placement(
    settings: DeviceSettings, estimate: MemoryEstimate, precision: str, ranks: Ranks
) -> Placement:
    """`auto` puts on the GPU, while they fit: the computation, and then the features. It leaves the
    graph on the host, since no timing shows yet that a GPU samples it faster."""
    wanted = {part: getattr(settings, part) for part in ("graph", "features", "compute")}
    gpu = _agreed_gpu(wanted, ranks)
    needs = {
        "compute": estimate.layers + estimate.batch,
        "features": estimate.features + estimate.tables,
        "graph": estimate.graph,
    }
    on_gpu = [part for part in needs if wanted[part] == "cuda"]
    for part in ("compute", "features"):
        fits = gpu and sum(needs[p] for p in (*on_gpu, part)) <= COMFORTABLE * gpu.free
        if fits and wanted[part] == "auto":
            on_gpu.append(part)
        if part not in on_gpu:  # The features would gain nothing there without this one.
            break
    if gpu and sum(needs[part] for part in on_gpu) > gpu.free:
        largest = max(on_gpu, key=needs.__getitem__)
        raise HeddleError(
            f"devices.{largest}=cuda: the GPU has {size(gpu.free)} free, and this job needs about "
            f"{estimate}. "
            + (ADVICE["batch"] if largest == "compute" else f"Use devices.{largest}=cpu.")
        )
    if gpu and precision == "bf16" and "compute" in on_gpu and not gpu.has_bf16:
        raise HeddleError("trainer.precision=bf16: this GPU has no bfloat16. Use fp32.")
    storage = _host_storage(settings.features, estimate, on_gpu, ranks)
    devices = {part: gpu.device if gpu and part in on_gpu else HOST for part in needs}
    spare = COMFORTABLE * gpu.free - sum(map(needs.__getitem__, on_gpu)) if gpu else 0
    placement = Placement(**devices, storage=storage, spare=int(spare) * ("compute" in on_gpu))
    why = f"{size(gpu.free)} free on the GPU" if gpu else "no GPU in use"
    log.info("Devices: %s%s", placement, f" (auto: {why})" if "auto" in wanted.values() else "")
    return placement


def _agreed_gpu(wanted: dict[str, str], ranks: Ranks) -> Gpu | None:
    """With the least memory of any rank's, so that all choose alike."""
    demands = [key for key, value in wanted.items() if value in ("cuda", "pinned")]
    mine = find_gpu(ranks) if demands or wanted["compute"] == "auto" else None
    found = ranks.gather(mine)
    if mine and all(found):
        return mine._replace(free=min(gpu.free for gpu in found if gpu))
    if demands:
        built = "torch finds none" if torch.backends.cuda.is_built() else "this torch is CPU-only"
        who = " on every rank" if any(found) else ""
        raise HeddleError(
            f"devices.{demands[0]}={wanted[demands[0]]} needs a GPU{who}, and {built}. "
            "Use devices=cpu or devices=auto."
        )
    return None


def _host_storage(
    wanted: str, estimate: MemoryEstimate, on_gpu: list[str], ranks: Ranks
) -> str | None:
    """Refuses what the host cannot hold. Mapped files need not fit, and ranks share them."""
    parts = {"process": estimate.process, "examples": estimate.examples}
    parts |= {"tables": estimate.tables * ("features" not in on_gpu)}
    turns = {"evaluation": estimate.evaluation}
    if "compute" not in on_gpu:
        parts["layers"], turns["batch"] = estimate.layers, estimate.batch
    if wanted == "pinned":
        parts["pinned"] = estimate.features
    parts |= [max(turns.items(), key=lambda turn: turn[1])]
    total, limit = sum(parts.values()) * ranks.local_size, memory_limit()
    if total > limit:
        each = f" on each of {ranks.local_size} ranks" * (ranks.local_size > 1)
        raise HeddleError(
            f"This job needs about {estimate}{each}, and may use {size(limit)}. "
            + ADVICE[max(parts, key=parts.__getitem__)]
        )
    if wanted == "disk" and not hasattr(os, "pread"):
        raise HeddleError("devices.features=disk needs Linux or macOS. Use devices.features=cpu.")
    crowded = estimate.features > COMFORTABLE * (limit - total) and hasattr(os, "pread")
    if wanted == "auto" and "features" not in on_gpu and crowded:
        return "disk"
    return wanted if wanted in ("pinned", "disk") else None


def choose_matmul(backend: str, placement: Placement, precision: str) -> str:
    """The backend of `segment_matmul`. This is where a GPU's kernels are first checked."""
    if placement.gpu:
        gpu_kernels(placement.gpu, torch.float32)
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    try:
        return choose_backend(backend, placement.compute, dtype)
    except ValueError as error:
        raise HeddleError(f"ops.segment_matmul={backend}: {error}. Use auto.") from error
