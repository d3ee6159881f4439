"""Record the kernels of two default runs in heddle/ops/cpu/usual.json. See usual.py beside it.

python scripts/write_kernel_list.py [OUTPUT]
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from heddle import cli
from heddle.ops.cpu import runtime, usual

FORECAST = """
edges:
  bought:
    file: sales.csv
    src: {type: user, column: user}
    dst: {type: item, column: item}
    time: day
    features: {price: numeric}
predict: {node: user, forecast: {of: bought, aggregate: any}, horizon: 14d}
"""


def kernels_of(command: str, *overrides: str) -> str:
    """A line for each kernel and signature that the command uses."""
    dispatchers: dict[runtime.Kernel, Any] = {}
    lines = []

    def recording(kernel: runtime.Kernel) -> Any:
        def compile_and_record(signature: Any) -> Any:
            lines.append(json.dumps([kernel.name, *map(usual.describe, signature)]))
            return compile_only(signature)

        if kernel not in dispatchers:  # A new one, since the last command's knows its signatures.
            own = dispatchers[kernel] = kernel.new_dispatcher()
            compile_only, own.compile = own.compile, compile_and_record
        return dispatchers[kernel]

    sys.argv[1:] = "devices=cpu", *overrides
    with patch.object(runtime.Kernel, "dispatcher", recording):
        getattr(cli, command)()
    return "[\n" + ",\n".join(lines) + "\n]"


def write_forecast(folder: Path) -> Path:
    draw, days = np.random.default_rng(0), np.arange("2020-01", "2021-01", dtype="datetime64[D]")
    columns = [draw.choice(values, 6000) for values in (300, 50, days, 20)]
    rows = (",".join(map(str, row)) for row in zip(*columns, strict=True))
    (folder / "sales.csv").write_text("\n".join(["user,item,day,price", *rows]))
    (folder / "graph.yaml").write_text(FORECAST)
    return folder / "graph.yaml"


def as_object(texts: dict[str, str]) -> str:
    return "{\n" + ",\n".join(f'"{name}": {text}' for name, text in texts.items()) + "\n}"


def record(folder: Path) -> str:
    forecast = ["data=tables", f"data.path={write_forecast(folder)}"]
    trained, predicted = {}, {}
    for name, data in {"bundled": [], "forecast": forecast}.items():
        run_dir = f"run_dir={folder}/{name}"
        trained[name] = kernels_of("train", run_dir, "trainer.epochs=2", "tracking=none", *data)
        predicted[name] = kernels_of("predict", run_dir, f"output={folder}/{name}.parquet")
    return as_object({"train": as_object(trained), "predict": as_object(predicted)}) + "\n"


if __name__ == "__main__":
    output = Path(sys.argv[1]) if sys.argv[1:] else usual.LIST
    with tempfile.TemporaryDirectory() as scratch:
        output.write_text(record(Path(scratch)))
