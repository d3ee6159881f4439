"""docs/monthly.md, as it is written, on a small made-up shop."""

import datetime
import json
import os
import random
import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.helpers import ROOT

PAGE = (ROOT / "docs" / "monthly.md").read_text()
DAYS = [str(datetime.date(2023, 1, 1) + datetime.timedelta(n)) for n in range(762)]


def orders():
    """Each customer orders at a pace of their own, and leaves one day."""
    draws = random.Random(0)
    for customer in range(120):
        pace, leaves = draws.uniform(0.02, 0.15), draws.randint(400, 1500)
        days = (day for day in DAYS[:leaves] if draws.random() < pace)
        yield from ((f"{customer:04}", f"p{draws.randrange(10)}", day) for day in days)


@pytest.mark.slow
def test_the_page_goes_from_a_database_to_monthly_scores(tmp_path):
    (schema, to_review), (*first, refresh) = (
        re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL) for language in ("sql", "sh")
    )
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with closing(sqlite3.connect(tmp_path / "shop.sqlite")) as shop:
        shop.executescript(schema)
        shop.executemany("INSERT INTO products VALUES (?, ?)", [(f"p{p}", p) for p in range(10)])
        customers = [(f"{c:04}", 20 + c % 50) for c in range(120)]
        shop.executemany("INSERT INTO customers VALUES (?, ?)", customers)
        for years, commands in ((("2023", "2024"), "".join(first)), ("2025", refresh)):
            rows = [order for order in orders() if order[2].startswith(years)]
            shop.executemany("INSERT INTO orders VALUES (?, ?, ?)", rows)
            shop.commit()
            keys = {"cwd": tmp_path, "env": os.environ | {"PATH": path}, "text": True}
            result = subprocess.run(["sh", "-ec", commands], capture_output=True, **keys)
            assert result.returncode == 0, result.stderr
            flagged = [row[0] for row in shop.execute(to_review)]
            assert 0 < len(flagged) <= 24 and all(re.fullmatch(r"0\d{3}", id_) for id_ in flagged)
        months = shop.execute("SELECT DISTINCT time FROM scores ORDER BY 1").fetchall()
    assert len(months) == 2
    summary = json.loads((tmp_path / "runs" / "december" / "summary.json").read_text())
    assert len(summary["backtest"]) == 2
