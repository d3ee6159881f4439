"""Time a default forecast on a large table of purchases, and measure its memory. Linux only.

python scripts/benchmarks/large_forecast.py FOLDER                # 50 million events, as Parquet
python scripts/benchmarks/large_forecast.py FOLDER --events 5000000 --format csv

It writes the table unless FOLDER has it, and runs `heddle-train` with an empty cache of graphs, and
then `heddle-predict` for all customers. Any other argument goes to `heddle-train`.

*Held* is the memory that the processes hold themselves, which a machine must have. *Resident* adds
the pages of mapped files that they have touched, which the system drops when memory is short.
`--leave-gb 4` makes it short: the script itself takes the rest of a machine that has no swap.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv, parquet

ROOT = Path(__file__).parents[2]
DAY, DAYS, START = 86_400, 730, 1_672_531_200  # From 1 January 2023.
EVENTS_PER_CUSTOMER, PRODUCTS, LINES_PER_ORDER = 25, 100_000, 2.5
TARGET_BYTES, TARGET_SECONDS = 4e9, 1200
# The line of the log with which each stage ends.
STAGES = {
    "Graph:": "read the table, make the examples, build the graph",
    "Memory:": "choose the history columns",
    "Trees:": "train the GNN and the trees, validate",
    "Report:": "test, write the predictions and the report",
}
SPEC = """edges:
  bought:
    file: {file}
    src: {{type: customer, column: CustomerID}}
    dst: {{type: product, column: StockCode}}
    time: InvoiceDate
    features: {{Quantity: numeric, UnitPrice: numeric}}
    where: {{Quantity: {{above: 0}}}}
predict:
  node: customer
  forecast: {{of: bought, aggregate: any}}
  horizon: 30d
"""


def write_table(path: Path, events: int) -> None:
    """In order of time. Customers join throughout, order at heavy-tailed rates, and then leave.
    Those who buy dear products leave sooner, and 2% of the rows are returns."""
    random = np.random.default_rng(0)
    count = events // EVENTS_PER_CUSTOMER
    joins = random.uniform(-0.25 * DAYS, DAYS, count).clip(min=0)
    taste = random.normal(size=count)
    stays = np.minimum(random.exponential(400 * np.exp(-0.5 * taste)), DAYS - joins)
    share = random.lognormal(0, 1.2, count) * stays
    orders = 1 + random.multinomial(int(events / LINES_PER_ORDER) - count, share / share.sum())
    customer = np.repeat(np.arange(count, dtype=np.int32), orders)
    days = joins[customer] + stays[customer] * random.random(len(customer))
    by_time = days.argsort()
    customer, seconds = customer[by_time], START + (days[by_time] * DAY).astype(np.int64)
    lines = 1 + np.bincount(random.integers(len(days), size=events - len(days)), None, len(days))
    ids = 10_000_000 + random.permutation(count)
    prices = random.lognormal(1.2, 0.9, PRODUCTS).round(2) + 0.05
    prices = np.sort(prices.reshape(-1, 2)).ravel()  # Of each pair, the second is the dear one.
    codes = pa.array(random.permutation(PRODUCTS) + 100_000).cast(pa.string())
    codes = pc.binary_join_element_wise("P", codes, "")
    writer = None
    for start in range(0, len(lines), 400_000):
        who, when = (
            np.repeat(column[start : start + 400_000], lines[start : start + 400_000])
            for column in (customer, seconds)
        )
        product = 2 * (PRODUCTS // 2 * random.random(len(who)) ** 3).astype(np.int64)
        product += random.normal(size=len(who)) < taste[who]
        table = pa.table(
            {
                "CustomerID": ids[who],
                "StockCode": codes.take(product),
                "InvoiceDate": pa.array(when, pa.timestamp("s")),
                "Quantity": random.geometric(0.3, len(who))
                * np.where(random.random(len(who)) < 0.02, -1, 1),
                "UnitPrice": (prices[product] * random.choice([1, 1, 0.9, 0.75], len(who))).round(
                    2
                ),
            }
        )
        kind = csv.CSVWriter if path.suffix == ".csv" else parquet.ParquetWriter
        writer = writer or kind(path, table.schema)
        writer.write_table(table)
    assert writer
    writer.close()


def memory_of(processes: list[psutil.Process]) -> np.ndarray:
    """Held and resident."""
    total = np.zeros(2)
    for process in processes:
        with suppress(psutil.Error):
            found = process.memory_info()
            total += found.rss - found.shared, found.rss
    return total


def measure(name: str, arguments: list[str], most_bytes: float) -> np.ndarray:
    """Prints each stage of a command. Returns its seconds, CPU seconds, held and resident bytes."""
    child = subprocess.Popen(
        [sys.executable, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | {"PYTHONUNBUFFERED": "1"},
    )
    process, peak, done = psutil.Process(child.pid), np.zeros(2), threading.Event()

    def watch() -> None:
        tree, turn = [process], 0
        while not done.wait(0.02):
            if (turn := turn + 1) % 50 == 0:  # Finding the children is slow.
                with suppress(psutil.Error):
                    tree = [process, *process.children(recursive=True)]
            np.maximum(peak, memory_of(tree), out=peak)
            if peak[0] > most_bytes:
                child.kill()

    def clocks() -> np.ndarray:
        return np.array([time.perf_counter(), sum(process.cpu_times()[:4])])

    def end(stage: str) -> None:
        marks.append(clocks())
        stages.append(np.r_[marks[-1] - marks[-2], peak])
        peak[:] = 0
        show(f"  {stage}", stages[-1])

    marks, stages, log = [clocks()], list[np.ndarray](), []
    threading.Thread(target=watch, daemon=True).start()
    for line in child.stdout or ():
        log.append(line)
        for mark, stage in STAGES.items() if name == "heddle-train" else ():
            if line.startswith(mark):
                end(stage)
    end("exit" if stages else "read the table, build the graph, predict")
    done.set()
    if child.wait():
        sys.exit(f"{''.join(log)}{name} failed, or held more than {most_bytes / 1e9:g} GB.")
    print(*(f"  {line}" for line in log if "examples" in line and "Note" in line), sep="", end="")
    total = np.r_[np.sum(stages, 0)[:2], np.max(stages, 0)[2:]]
    show(name, total)
    return total


def show(name: str, row: np.ndarray) -> None:
    print(
        f"{name:<54}{row[0]:8.0f}{row[1]:8.0f}{row[2] / 1e9:10.2f}{row[3] / 1e9:13.2f}", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--events", type=int, default=50_000_000)
    parser.add_argument("--format", choices=["parquet", "csv"], default="parquet")
    parser.add_argument("--stop-at-gb", type=float, default=7, help="of held memory")
    parser.add_argument("--leave-gb", type=float, help="of memory, for the run and its files")
    parser.add_argument("--write-only", action="store_true")
    options, settings = parser.parse_known_args()
    folder, name = options.folder.resolve(), f"sales-{options.events}.{options.format}"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "graph.yaml").write_text(SPEC.format(file=name))
    if options.write_only:
        write_table(folder / f"partial.{options.format}", options.events)
        (folder / f"partial.{options.format}").rename(folder / name)
        return
    if not (folder / name).exists():  # In a process of its own, which gives its memory back.
        subprocess.run([sys.executable, *sys.argv, "--write-only"], check=True)
    work, most = folder / "work", options.stop_at_gb * 1e9
    shutil.rmtree(work, ignore_errors=True)
    if options.leave_gb:
        spare = psutil.virtual_memory().available - int(options.leave_gb * 1e9)
        _taken = np.ones(max(spare, 0), np.uint8)
        print(f"{psutil.virtual_memory().available / 1e9:.1f} GB of memory are available.")
    print(f"{name:<54}{'s':>8}{'CPU s':>8}{'held, GB':>10}{'resident, GB':>13}")
    train = [f"data.path={folder}", f"data.cache_dir={work}/cache", f"run_dir={work}/run"]
    trained = measure(
        "heddle-train", [str(ROOT / "train.py"), "data=tables", *train, *settings], most
    )
    predict = [f"run_dir={work}/run", f"output={work}/all.parquet"]
    predicted = measure("heddle-predict", [str(ROOT / "predict.py"), *predict], most)
    summary = json.loads((work / "run" / "summary.json").read_text())
    rows = parquet.read_metadata(work / "all.parquet").num_rows
    print(f"Test ROC AUC {summary['test']['roc_auc']:.4f}; {rows:,} customers predicted.")
    held, resident = np.maximum(trained, predicted)[2:]
    for what, meets in (
        ("Training within 20 minutes", trained[0] <= TARGET_SECONDS),
        ("Held memory within 4 GB", held <= TARGET_BYTES),
        ("Resident memory within 4 GB", resident <= TARGET_BYTES),
    ):
        print(f"{what}: {'yes' if meets else 'no'}")
    shutil.rmtree(work / "cache")


if __name__ == "__main__":
    main()
