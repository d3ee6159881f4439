#!/usr/bin/env bash
# Install the lowest versions that pyproject.toml declares, and run the tests on them.
# Usage: scripts/check_floors.sh [PYTEST ARGUMENTS]
#
#   PYTHON      the interpreter to start from (default python3)
#   FLOORS_ENV  a folder in which to keep the environment for the next time (default: a scratch one)
#   HOLD        packages to hold at the version that PYTHON has. HOLD=torch saves a large download.
set -euo pipefail
python=$("${PYTHON:-python3}" -c 'import sys; print(sys.executable)')
if [[ -n ${FLOORS_ENV:-} ]]; then
  mkdir -p "$FLOORS_ENV"
  env=$(cd "$FLOORS_ENV" && pwd)
else
  env=$(mktemp -d)
  trap 'rm -rf "$env"' EXIT
fi
cd "$(dirname "$0")/.."
unset PYTHONPATH

[[ -x $env/bin/python ]] || "$python" -m venv "$env"
"$python" - >"$env/floors.txt" <<'PINS'
import os, re, tomllib
from importlib.metadata import version

with open("pyproject.toml", "rb") as file:
    project = tomllib.load(file)["project"]
held = os.environ.get("HOLD", "").replace(",", " ").split()
for requirement in sum(project["optional-dependencies"].values(), project["dependencies"]):
    if floor := re.match(r"([\w.-]+)[^;]*?>=\s*([\w.]+)", requirement):
        name, lowest = floor.groups()
        print(f"{name}=={version(name).partition('+')[0] if name in held else lowest}")
PINS
"$env/bin/python" -m pip install --constraint "$env/floors.txt" --editable ".[dev]" >"$env/pip.log" 2>&1 ||
  { tail -n 30 "$env/pip.log"; exit 1; }
echo "Testing with: $(tr '\n' ' ' <"$env/floors.txt")"
# With its own cache, so that the kernels are compiled by the lowest Numba too.
HEDDLE_CACHE_DIR=$env/cache PATH=$env/bin:$PATH "$env/bin/python" -m pytest "$@"
