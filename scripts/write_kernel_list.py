"""Record the kernels of a default run in heddle/ops/cpu/usual.json. See usual.py beside it.

python scripts/write_kernel_list.py [OUTPUT]
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

from heddle import cli
from heddle.ops.cpu import runtime, usual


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
    return f'"{command}": [\n' + ",\n".join(lines) + "\n]"


if __name__ == "__main__":
    output = Path(sys.argv[1]) if sys.argv[1:] else usual.LIST
    with tempfile.TemporaryDirectory() as folder:
        run_dir = f"run_dir={folder}/run"
        trained = kernels_of("train", run_dir, "trainer.epochs=1", "tracking=none")
        predicted = kernels_of("predict", run_dir, f"output={folder}/scores.parquet")
    output.write_text(f"{{\n{trained},\n{predicted}\n}}\n")
