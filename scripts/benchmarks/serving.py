"""One id over HTTP on online-retail, beside the `heddle-predict` command of a release.

python scripts/benchmarks/serving.py DATA RUNS [--revision c01e6f3]
python scripts/benchmarks/serving.py DATA RUNS --soak MINUTES [--rate 12]

DATA holds online-retail/. The runs are trained into the folder RUNS, unless they are there already.

The release has no forecasts. Its run labels each customer with whether they buy in the last month,
on the same purchases and with the same two layers of R-GCN. Both that run and the forecast are
served. With --soak, it fails on any error or wrong answer.
"""

import argparse
import json
import random
import shutil
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil
import yaml
from forecasts import write_graph
from peers import machine, table
from release import HERE, unpack

import heddle
from heddle.engine.checkpoint import BEST

CLIENTS = 16
BEST_SELLERS = ("85123A", "22423", "85099B")
SHORT = ("trainer.max_steps=30", "tracking=none", "report.enabled=false")
Body = Callable[[str], dict[str, Any]]


def one_id(customer: str) -> dict[str, Any]:
    return {"ids": [customer]}


def at_a_date(customer: str) -> dict[str, Any]:
    return {"ids": [customer], "at": "2011-10-10"}


def with_rows(customer: str) -> dict[str, Any]:
    sale = {"CustomerID": customer, "InvoiceDate": "2011-12-09 12:00:00", "Quantity": 6}
    sales = [sale | {"StockCode": code, "UnitPrice": 2.55} for code in BEST_SELLERS]
    return {"ids": [customer], "rows": {"bought": sales}}


BODIES = {"one id": one_id, "with `at`": at_a_date, "with three new rows": with_rows}


def run_command(tree: Path, script: str, *keys: str) -> float:
    """Its seconds. A script imports the Heddle that lies beside it."""
    begun = time.perf_counter()
    job = subprocess.run([sys.executable, tree / script, *keys], capture_output=True)
    if job.returncode:
        sys.exit(job.stderr.decode())
    return time.perf_counter() - begun


def train(tree: Path, graph: Path, run_dir: Path, *keys: str) -> Path:
    """A short run, since the time of an answer does not depend on how good the weights are."""
    if not (run_dir / "summary.json").exists():
        shutil.rmtree(run_dir, ignore_errors=True)
        places = "data=tables", f"data.path={graph}", f"run_dir={run_dir}"
        run_command(tree, "train.py", "model=rgcn", *places, *SHORT, *keys)
    return run_dir


def purchases(data: Path) -> pd.DataFrame:
    sales = pd.read_csv(data / "online-retail" / "sales.csv.gz", dtype={"CustomerID": "Int64"})
    return sales[(sales.Quantity > 0) & sales.CustomerID.notna()]


def graph_for_the_release(sales: pd.DataFrame, folder: Path) -> Path:
    last_month = sales.InvoiceDate > "2011-11-09"
    sales[["CustomerID", "StockCode", "InvoiceDate"]].to_csv(folder / "bought.csv", index=False)
    labels = last_month.groupby(sales.CustomerID).any().rename("buys")
    labels.to_csv(folder / "customers.csv")
    ends = {"src": ("customer", "CustomerID"), "dst": ("product", "StockCode")}
    bought = {end: {"type": kind, "column": column} for end, (kind, column) in ends.items()}
    spec = {
        "nodes": {"customer": {"file": "customers.csv", "id": "CustomerID"}},
        "edges": {"bought": {"file": "bought.csv", "time": "InvoiceDate"} | bought},
        "predict": {"node": "customer", "column": "buys"},
    }
    (folder / "customers.yaml").write_text(yaml.safe_dump(spec))
    return folder / "customers.yaml"


@dataclass(frozen=True)
class Server:
    port: int
    process: psutil.Process

    def connect(self) -> "closing[HTTPConnection]":
        return closing(HTTPConnection("127.0.0.1", self.port, timeout=300))


@contextmanager
def served(run_dir: Path, *keys: str) -> Iterator[Server]:
    command = [sys.executable, "-c", "from heddle.cli import serve; serve()"]
    command += [f"run_dir={run_dir}", "port=0", *keys]
    with subprocess.Popen(command, cwd=HERE, stdout=subprocess.PIPE, text=True) as job:
        try:
            address = job.stdout and job.stdout.readline()
            if not address:
                sys.exit("The server did not start.")
            yield Server(int(address.rpartition(":")[2]), psutil.Process(job.pid))
        finally:
            job.terminate()


def post(connection: HTTPConnection, route: str, body: Any) -> tuple[int, int, Any]:
    """The status, the version that answered, and the answer."""
    connection.request("POST", route, json.dumps(body), {"Content-Type": "application/json"})
    response = connection.getresponse()
    content, version = response.read(), int(response.getheader("Heddle-Version", 0))
    return response.status, version, json.loads(content) if response.status == 200 else content


def latencies(server: Server, body: Body, ids: list[str], seconds: float) -> list[float]:
    """Of one client, which asks about each id at most once, until the time is up."""
    found, end = [], time.perf_counter() + seconds
    with server.connect() as connection:
        for customer in ids:
            if (begun := time.perf_counter()) > end:
                break
            status, _, answer = post(connection, "/predict", body(customer))
            found.append(time.perf_counter() - begun)
            if status != 200 or answer["predictions"][0]["id"] != customer:
                sys.exit(f"{body(customer)} gave {status}: {answer}")
    return found


def measure(server: Server, body: Body, ids: list[str], seconds: float) -> tuple[float, ...]:
    """One client's median and 99th percentile in ms, and the requests a second of many."""
    alone = latencies(server, body, ids[::2], seconds)
    shares, begun = [ids[1::2][n::CLIENTS] for n in range(CLIENTS)], time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        count = sum(pool.map(lambda own: len(latencies(server, body, own, seconds)), shares))
    rate = count / (time.perf_counter() - begun)
    return len(alone), *np.percentile(alone, [50, 99]) * 1000, rate


def timings(data: Path, runs: Path, revision: str, seconds: float) -> str:
    sales, release = purchases(data), runs / revision
    ids = random.Random(0).sample(list(map(str, sales.CustomerID.unique())), k=4000)
    if not release.exists():
        unpack(revision, release)
    old = train(release, graph_for_the_release(sales, runs), runs / f"nodes-{revision}")
    forecast = train(HERE, write_graph(data, "buys_again", runs), runs / "forecast-0")
    # The first call builds the graph and compiles the kernels, so it does not count.
    _, *calls = (run_command(release, "predict.py", f"run_dir={old}") for _ in range(4))
    command_ms, rows = 1000 * statistics.median(calls), []
    for title, run_dir, bodies in (
        (f"the run of {revision}", old, {"one id": one_id}),
        ("the forecast", forecast, BODIES),
    ):
        with served(run_dir) as server:
            for name, body in bodies.items():
                count, median, slow, rate = measure(server, body, ids, seconds)
                cells = (
                    f"{median:.2f}",
                    f"{slow:.2f}",
                    f"{rate:,.0f}",
                    f"{command_ms / median:,.0f}",
                )
                rows.append([f"{title}, {name}", count, *cells])
    header = f"served|requests|median ms|99th percentile|a second, {CLIENTS} clients|times as fast"
    return f"heddle-predict of {revision}: {command_ms:,.0f} ms.\n\n{table(header, rows)}"


class Soak:
    """Two versions that differ in both weights and data, so that half of each matches neither.

    The server numbers its versions from 1, and so the odd ones are the first.
    """

    def __init__(self, data: Path, runs: Path) -> None:
        graph, sales = write_graph(data, "buys_again", runs), purchases(data)
        self.folder = runs / "soak"
        (self.folder / BEST).parent.mkdir(parents=True, exist_ok=True)
        spec = yaml.safe_load(graph.read_text())
        spec["edges"]["bought"]["file"] = "sales.parquet"
        (self.folder / "graph.yaml").write_text(yaml.safe_dump(spec, sort_keys=False))
        earlier = sales[sales.InvoiceDate < "2011-12-01"]
        ids = random.Random(0).sample(list(map(str, earlier.CustomerID.unique())), k=60)
        self.bodies = [body(customer) for body in BODIES.values() for customer in ids]
        self.files, self.expected = [], []
        for seed, own in enumerate((earlier, sales)):
            weights = train(HERE, graph, runs / f"forecast-{seed}", f"seed={seed}") / BEST
            self.files.append({BEST: weights.read_bytes(), Path("sales.parquet"): own.to_parquet()})
            self.write(self.files[-1])
            run = heddle.Run(self.folder, heddle.load_graph(self.folder / "graph.yaml"))
            self.expected.append([run.predict(**body)["probability"][0] for body in self.bodies])
        self.write(self.files[0])
        self.version, self.stopped = 1, False  # The last version that a reload has confirmed.

    def write(self, files: dict[Path, bytes]) -> None:
        for name, content in files.items():
            (self.folder / name).write_bytes(content)

    def client(self, server: Server, seed: int, pause: float) -> Counter[str]:
        outcomes: Counter[str] = Counter()
        draws = random.Random(seed)
        with server.connect() as connection:
            while not self.stopped:
                number, least = draws.randrange(len(self.bodies)), self.version
                try:
                    status, version, answer = post(connection, "/predict", self.bodies[number])
                except (OSError, HTTPException):
                    connection.close()
                    status = 0
                if status == 200:
                    wanted = self.expected[(version - 1) % 2][number].as_py()
                    same = abs(answer["predictions"][0]["probability"] - wanted) < 1e-6
                    outcomes["right" if same and version >= least else "wrong"] += 1
                else:
                    outcomes["errors"] += 1
                time.sleep(draws.uniform(0, 2 * pause))
        return outcomes

    def reload(self, server: Server, broken: bool) -> str:
        self.write(self.files[self.version % 2] | ({BEST: b"half a checkpoint"} if broken else {}))
        with server.connect() as connection:
            status, _, answer = post(connection, "/reload", {})
        if status != (409 if broken else 200):
            return "errors"
        self.version = self.version if broken else answer["version"]
        return "refused reloads" if broken else "reloads"

    def run(self, minutes: float, rate: float) -> bool:
        """A reload every 15 seconds, of which each fifth finds a broken checkpoint."""
        outcomes = Counter(right=0, wrong=0, errors=0)
        memory: dict[int, float] = {}
        path = f"data.path={self.folder / 'graph.yaml'}"
        with served(self.folder, path) as server, ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(self.client, server, n, CLIENTS / rate) for n in range(CLIENTS)]
            begun, used = time.monotonic(), sum(server.process.cpu_times())
            try:
                while (now := time.monotonic()) < begun + 60 * minutes:
                    outcomes[self.reload(server, broken=outcomes.total() % 5 == 4)] += 1
                    time.sleep(max(0, now + 15 - time.monotonic()))
                    memory[int(now - begun) // 60] = server.process.memory_info().rss / 1e6
            finally:
                self.stopped = True
            seconds = time.monotonic() - begun
            cores = (sum(server.process.cpu_times()) - used) / seconds
            for client in clients:
                outcomes.update(client.result())
        print(f"{seconds:.0f} s, in which the server used {cores:.2f} cores: {dict(outcomes)}")
        print("Its resident MB, minute by minute:", *(f"{mb:.0f}" for mb in memory.values()))
        return outcomes["right"] > 0 == outcomes["wrong"] == outcomes["errors"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--revision", default="c01e6f3")
    parser.add_argument("--seconds", type=float, default=6, help="at most, for each timing")
    parser.add_argument("--soak", type=float, metavar="MINUTES")
    parser.add_argument("--rate", type=float, default=12, help="about so many requests a second")
    arguments = parser.parse_args()
    data, runs = arguments.data.resolve(), arguments.runs.resolve()
    runs.mkdir(parents=True, exist_ok=True)
    print(f"{machine()}.\n")
    if not arguments.soak:
        print(timings(data, runs, arguments.revision, arguments.seconds))
    elif not Soak(data, runs).run(arguments.soak, arguments.rate):
        sys.exit("There were errors or wrong answers.")


if __name__ == "__main__":
    main()
