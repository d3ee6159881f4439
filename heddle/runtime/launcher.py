"""What `torchrun` and submitit tell a process. This imports no torch, so commands start fast."""

import os
import socket
import sys

import psutil


def variable(name: str, default: int) -> int:
    return int(os.environ.get(name, default))


def world_size() -> int:
    return variable("WORLD_SIZE", 1) if "RANK" in os.environ else 1


def leads() -> bool:
    return world_size() == 1 or variable("RANK", 0) == 0


def process_name(process: psutil.Process) -> str:
    """Unlike a process id, this is never used twice."""
    return f"{socket.gethostname()}/{process.pid}/{process.create_time()}"


def launcher() -> psutil.Process | None:
    """The `torchrun` that started this process, and that starts it again after a failure."""
    return psutil.Process().parent() if "TORCHELASTIC_RUN_ID" in os.environ else None


def submitit_job() -> str | None:
    """The id of the job that submitit runs in this process. A requeued job keeps its id."""
    submitit = sys.modules.get("submitit")  # A job's child inherits the variables alone.
    if submitit and "SUBMITIT_FOLDER" in os.environ:
        return str(submitit.JobEnvironment().job_id)
    return None


def restarter() -> str | None:
    """Names what may start this command again with the same arguments, if anything may."""
    parent = launcher()
    return process_name(parent) if parent else submitit_job()


def user_chose_threads() -> bool:
    """`torchrun` sets OMP_NUM_THREADS to 1 for its ranks where the user has not set it."""
    if os.environ.get("OMP_NUM_THREADS") == "1" and (parent := launcher()):
        try:
            return "OMP_NUM_THREADS" in parent.environ()
        except psutil.Error:
            return True
    return "OMP_NUM_THREADS" in os.environ
