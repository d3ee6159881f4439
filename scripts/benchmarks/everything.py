"""Each feature through each interface that has it, on a made-up shop and one ten times as large.

python scripts/benchmarks/everything.py [--only CASE ...] [--through command python http peer]

sides/cases.py lists the cases. Training starts from the tables, with an empty cache of graphs. A
command is a whole process. A request in Python or over HTTP is the median of 20, to a loaded run.
Another --seed gives another shop. Kernels are compiled at first use, so time a second run.

Each result is appended to --results, and the table is of all that this file has, so the cases can
be run in parts. `--only` alone only prints the table.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from peers import KEEP_FREED_MEMORY, SIDES, machine, python_of, run_side, table
from serving import post, served

sys.path.insert(0, str(SIDES))
from cases import CASES, TEST, VALID, cost, customers, request, request_cost, write_graph

Costs = Iterator[tuple[str, list[float]]]  # For each feature: seconds, CPU seconds and peak MB.
Key = tuple[str, str, str]  # Case, feature and interface.


def process_cost(*command: Any, **env: str) -> list[float]:
    started, arguments = time.perf_counter(), list(map(str, command))
    with subprocess.Popen(
        arguments, env=os.environ | env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as job:
        output = job.stdout and job.stdout.read()
        _, status, used = os.wait4(job.pid, 0)
    if status:
        sys.exit(f"{' '.join(arguments)} failed:\n{output}")
    return [time.perf_counter() - started, used.ru_utime + used.ru_stime, used.ru_maxrss / 1000]


def command(name: str, *arguments: Any, **keys: Any) -> list[float]:
    pairs = (f"{key}={json.dumps(v) if v is None else v}" for key, v in keys.items())
    program = f"from heddle.cli import {name}; {name}()"
    return process_cost(sys.executable, "-c", program, *arguments, *pairs)


def through_commands(name: str, folder: Path) -> Costs:
    case, run_dir, one = CASES[name], folder / "command", f"['{customers(folder)[0]}']"
    common = {"tracking": "none", "data.cache_dir": folder / "cache"}
    tables = {"data": "tables", "data.path": folder / "graph.yaml", "run_dir": run_dir}
    if name == "forecast":
        yield "init", command("init", folder / "newer", "-o", folder / "proposed.yaml")
    yield "train", command("train", **(case.settings or {}) | tables | common)
    predictions: dict[str, dict[str, Any]] = {
        "predict": {},
        "explain": {"explain": one},
        "embed": {"embeddings": "customer"},
        "evaluate": {"evaluate": True},
    }
    for ask in filter(predictions.__contains__, case.asks):
        output = {"output": folder / f"{ask}.parquet"} if ask != "evaluate" else {}
        yield ask, command("predict", run_dir=run_dir, **predictions[ask] | output)
    if "refresh" in case.asks:
        newer = {"data.path": folder / "newer" / "graph.yaml", "run_dir": folder / "refreshed"}
        yield "refresh", command("train", init_from=run_dir, **newer | common)


def through_python(name: str, folder: Path) -> Costs:
    yield from run_side("heddle", "python_side.py", name, folder)["costs"].items()


def through_http(name: str, folder: Path) -> Costs:
    """It serves the run that another interface has trained."""
    ids = customers(folder)
    if not (asks := [ask for ask in CASES[name].asks if request(ask, ids)]):
        return
    run_dir = next(folder.glob("*/summary.json")).parent
    with served(run_dir) as server, server.connect() as connection:

        def send(route: str, body: dict[str, Any]) -> None:
            status, _, answer = post(connection, f"/{route}", body)
            if status != 200:
                sys.exit(f"{route} of {name} gave {status}: {answer}")

        for ask in asks:
            yield ask, request_cost(ask, ids, send, server.process)
        if "refresh" in CASES[name].asks:
            yield "reload", cost(lambda _: send("reload", {}), server.process)


def through_peer(name: str, folder: Path) -> Costs:
    if peer := CASES[name].peer:
        library, extra = ("pyg", (10, 0)) if "pyg" in peer else ("heddle", ())
        job = SIDES / peer, folder / "sales.csv", folder / "peer.parquet", VALID, TEST, *extra
        yield "train", process_cost(python_of(library), *job, **KEEP_FREED_MEMORY)


INTERFACES = {
    "command": through_commands,
    "python": through_python,
    "http": through_http,
    "peer": through_peer,
}


def measure(name: str, count: int, seed: int, interfaces: list[str]) -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "shop")
        run_side("heddle", "shop.py", folder, count, seed)
        for own in (folder, folder / "newer"):
            write_graph(CASES[name], own)
        for interface in interfaces:
            for ask, found in INTERFACES[interface](name, folder):
                yield {"key": (name, ask, interface), "customers": count, "cost": found}


def summary(results: list[dict[str, Any]], sizes: list[int]) -> str:
    costs: dict[Key, dict[int, list[float]]] = {}
    for result in results:
        costs.setdefault(tuple(result["key"]), {})[result["customers"]] = result["cost"]
    rows = []
    for key, own in sorted(costs.items(), key=lambda item: list(CASES).index(item[0][0])):
        if not own.keys() >= set(sizes):
            continue
        seconds, cpu, peak = zip(*(own[size] for size in sizes), strict=True)
        peer = costs.get((*key[:2], "peer"), {}) if key[2] == "command" else {}
        ratios = [peer[size][0] / own[size][0] for size in sizes if size in peer]
        cells = [(seconds, ".3g"), ([seconds[-1] / seconds[0]], ".1f"), (cpu, ".3g")]
        cells += [(peak, ".0f"), (ratios, ".2f")]
        rows.append([*key, *(", ".join(format(v, form) for v in of) for of, form in cells)])
    header = "case|feature|through|seconds|growth|CPU seconds|peak MB|times as fast as the peer"
    return table(header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--through", nargs="+", choices=INTERFACES, default=list(INTERFACES))
    parser.add_argument("--customers", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--results", type=Path, default=Path("runs/benchmarks/everything.jsonl"))
    arguments = parser.parse_args()
    interfaces = [name for name in INTERFACES if name in arguments.through]
    if {"command", "python"}.isdisjoint(interfaces):
        parser.error("--through needs command or python, which train the run.")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    with arguments.results.open("a", buffering=1) as file:
        for name in arguments.only:
            for count in arguments.customers:
                for result in measure(name, count, arguments.seed, interfaces):
                    file.write(json.dumps(result) + "\n")
                    print(result, file=sys.stderr)
    results = list(map(json.loads, arguments.results.read_text().splitlines()))
    sizes = " and ".join(f"{count:,}" for count in arguments.customers)
    print(f"{machine()}. Each pair is for {sizes} customers.\n")
    print(summary(results, arguments.customers))


if __name__ == "__main__":
    main()
