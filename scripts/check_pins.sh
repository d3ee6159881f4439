#!/usr/bin/env bash
# Check that constraints.txt resolves with PyPI's own torch, on every Python that pyproject.toml
# allows. A CPU build of torch hides conflicts, as it requires neither Triton nor CUDA.
# Only metadata is fetched. Usage: scripts/check_pins.sh PYTHON, where PYTHON has uv.
set -euo pipefail
python=$("$1" -c 'import sys; print(sys.executable)')
cd "$(dirname "$0")/.."

versions=$("$python" - <<'VERSIONS'
import tomllib
from packaging.specifiers import SpecifierSet

with open("pyproject.toml", "rb") as file:
    allowed = SpecifierSet(tomllib.load(file)["project"]["requires-python"])
print(*allowed.filter(f"3.{minor}" for minor in range(30)))
VERSIONS
)
for version in $versions; do
  # Nothing may need a compiler. Hydra's parser comes only as source, and is plain Python.
  resolved=$("$python" -m uv pip compile pyproject.toml --extra dev --constraints constraints.txt \
    --python-version "$version" --python-platform x86_64-manylinux_2_28 \
    --system-certs --no-python-downloads --quiet \
    --only-binary :all: --no-binary antlr4-python3-runtime --no-header --no-annotate)
  if ! grep -q '^nvidia-' <<<"$resolved"; then
    echo "Python $version: this resolved a CPU build of torch, and so checks nothing." >&2
    exit 1
  fi
  echo "Python $version: $(grep -E '^(torch|triton)==' <<<"$resolved" | xargs)"
done
