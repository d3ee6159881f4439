"""Joining the process group, and keeping the replicas of a model equal."""

import atexit
import gc
import importlib
import socket
import time
import uuid
from collections.abc import Sequence
from datetime import timedelta
from itertools import compress
from typing import Any

import psutil
import torch
from torch import Tensor, distributed

from heddle.models.embedding import LearnedTable, sum_row_gradients
from heddle.runtime.errors import HeddleError
from heddle.runtime.launcher import variable, world_size
from heddle.runtime.ranks import ALONE, Ranks

# Long enough for another host to build its cache, or for the first rank to write a large table.
# A rank that dies is noticed at once, by its closed connections.
TIMEOUT = timedelta(hours=1)
# A host that loses power or its network closes nothing. It counts as dead after so long.
SILENT_SECONDS = 120


def join_ranks() -> Ranks:
    """The ranks that `torchrun` started. The group lasts as long as the process."""
    if world_size() == 1:
        return ALONE
    local_rank = variable("LOCAL_RANK", 0)
    if not distributed.is_initialized():
        # torch may import this module later, whose default arguments would keep the group for ever.
        importlib.import_module("torch.distributed.nn")
        with_gpus = torch.cuda.is_available() and distributed.is_nccl_available()
        earlier = _connections()
        store, rank, size = next(distributed.rendezvous("env://", timeout=TIMEOUT))
        store = distributed.PrefixStore(_agree_on_attempt(store, rank, size), store)
        backend = "cpu:gloo,cuda:nccl" if with_gpus else "gloo"
        distributed.init_process_group(
            backend, timeout=TIMEOUT, world_size=size, rank=rank, store=store
        )
        atexit.register(_leave)
        _notice_silent_hosts(_connections() - earlier)
    rank, size = distributed.get_rank(), distributed.get_world_size()
    return Ranks(rank, size, local_rank, variable("LOCAL_WORLD_SIZE", 1))


def _connections() -> set[int]:
    """The descriptors of this process's TCP connections, on Linux."""
    found = psutil.Process().net_connections("tcp") if psutil.LINUX else []
    return {connection.fd for connection in found if connection.raddr}


def _notice_silent_hosts(connections: set[int]) -> None:
    """Let the kernel probe the connections that gloo has opened, for which torch has no setting.

    The other host's kernel answers, so a rank that is merely busy is never taken for dead.
    """
    for descriptor in connections:
        with socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as link:
            link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
                link.setsockopt(socket.IPPROTO_TCP, option, SILENT_SECONDS // 4)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * SILENT_SECONDS)


def abandon_ranks() -> None:
    """After an error, exit with NCCL's group open: it could wait for ranks that wait for us."""
    if torch.cuda.is_initialized():
        atexit.unregister(_leave)


def _leave() -> None:
    """End gloo's threads while Python still runs.

    Such a thread frees a collective's tensors, for which it needs the GIL. If it comes late, when
    Python is shutting down, the process aborts. The threads end only once nothing refers to the
    group. Garbage is collected first, because the last object to refer to it, such as a user's DDP,
    would wait for the threads while it holds the GIL.
    """
    if distributed.is_initialized():
        gc.collect()
        distributed.destroy_process_group()


def _agree_on_attempt(store: Any, rank: int, size: int) -> str:
    """A fresh name for this attempt's keys.

    torchrun's store outlives a restart, so it still holds the addresses of the dead ranks, and its
    hosts need not agree on the number of restarts. So each rank asks under a name of its own.
    """
    name = uuid.uuid4().hex
    if rank:
        store.set(f"heddle/asks/{rank}", name)
        attempt = store.get(f"heddle/answer/{name}").decode()
        store.add(f"heddle/joined/{attempt}", 1)
        return attempt
    deadline = time.monotonic() + TIMEOUT.total_seconds()
    while store.add(f"heddle/joined/{name}", 0) < size - 1:
        if time.monotonic() > deadline:
            raise HeddleError(f"Not all of the {size} ranks joined within {TIMEOUT}.")
        for other in range(1, size):
            store.set(f"heddle/answer/{store.get(f'heddle/asks/{other}').decode()}", name)
        time.sleep(0.02)
    return name


def average_gradients(weights: Sequence[Tensor], ranks: Ranks) -> None:
    """Give each weight the ranks' mean gradient, in one exchange. One that no rank used has none.

    torch's DDP would have to wrap the whole loss, which a user's own loop computes itself.
    """
    if ranks.size == 1:
        return
    used = ranks.max_(torch.tensor([int(weight.grad is not None) for weight in weights])).tolist()
    if not (weights := list(compress(weights, used))):
        return
    grads = (torch.zeros_like(w) if w.grad is None else w.grad for w in weights)
    flat = ranks.sum_(torch.cat([grad.flatten() for grad in grads]).div_(ranks.size))
    for weight, mean in zip(weights, flat.split([w.numel() for w in weights]), strict=True):
        weight.grad = mean.view_as(weight)


def mean_row_gradients(tables: list[LearnedTable], ranks: Ranks) -> list[tuple[Tensor, Tensor]]:
    """Take each table's (rows, gradient), averaged over the ranks. Only rows in use are exchanged:
    a replica gets those of all ranks, and a sharded table those that it holds."""
    if ranks.size == 1 or not tables:
        return [table.take_gradient() for table in tables]
    taken = [_in_order(table.take_gradients()) for table in tables]
    counts = torch.zeros(len(taken), ranks.size, dtype=torch.int64)
    counts[:, ranks.rank] = torch.tensor([len(rows) for rows, _ in taken])
    merged = []
    for table, (rows, grad), sizes in zip(tables, taken, ranks.sum_(counts).tolist(), strict=True):
        if any(sizes) and table.slices:
            rows, grad = sum_row_gradients(table.slices.deliver(rows, grad / ranks.size))
        elif any(sizes):
            parts = (ranks.gather_rows(part, sizes) for part in (rows.long(), grad / ranks.size))
            rows, grad = sum_row_gradients(list(zip(*parts, strict=True)))
        merged.append((rows, grad))
    return merged


def _in_order(gradients: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Those of several reads, by ascending rows. A row that was read twice is there twice."""
    if len(gradients) == 1:
        return gradients[0]
    rows, grad = map(torch.cat, zip(*gradients, strict=True))
    rows, order = rows.sort(stable=True)
    return rows, grad.index_select(0, order)
