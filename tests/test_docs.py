import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pandas as pd

from tests.helpers import ROOT, python


def blocks(page):
    return re.findall(r"```(python|sh)\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_the_tutorial_runs_as_written(tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for language, code in blocks("own-data.md"):
        command = [sys.executable, "-c", code] if language == "python" else ["sh", "-ec", code]
        result = subprocess.run(
            command, cwd=tmp_path, env=os.environ | {"PATH": path}, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
    scores = pd.read_csv(tmp_path / "scores.csv", dtype=str).set_index("id")
    assert scores.prediction[["0597", "0598", "0600"]].tolist() == ["garden", "kitchen", "sport"]
    assert len(pd.read_parquet(tmp_path / "products.parquet")) == 60


def test_the_operator_examples_run():
    result = python("-c", "".join(code for _, code in blocks("operators.md")))
    assert result.returncode == 0, result.stderr


def test_the_configuration_reference_follows_the_schema():
    script = runpy.run_path(ROOT / "scripts" / "write_config_reference.py")
    assert script["PAGE"].read_text() == script["page"](), "run scripts/write_config_reference.py"


def test_links_between_pages_resolve():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
