"""What newer data must be warned of, and what it must not."""

import json

import numpy as np
import pandas as pd
import pytest

import heddle
from tests.specs import edge, node, read, read_again
from tests.tables import train

WORDS = [f"w{number}" for number in range(300)]
FEATURES = {
    "amount": "numeric", "returns": "numeric", "country": "category", "labels": "tags",
    "note": "text", "place": "vector", "day": "date", "month": "category", "year": "numeric",
    "serial": "numeric", "invoice_no": "category", "token": "category",
}  # fmt: skip


def sales(size, start=0, seed=0):
    """Rows that differ from `start` to `start` only in their dates and ids."""
    random, number = np.random.default_rng([seed, start]), np.arange(start, start + size)
    day = pd.Timestamp("2020-01-01") + pd.to_timedelta(number // 2, "D")
    zipf = 1 / np.arange(1, 301) / (1 / np.arange(1, 301)).sum()
    return pd.DataFrame(
        {
            "id": number, "user": random.integers(50, size=size), "shop": number % 7,
            "amount": random.lognormal(3, 0.5, size).round(2),
            "returns": random.poisson(0.2, size),
            "country": random.choice(["DE", "FR", "IT", None], size, p=[0.5, 0.3, 0.1, 0.1]),
            "labels": ["|".join(random.choice(list("abcdef"), 2)) for _ in number],
            "note": [" ".join(row) for row in random.choice(WORDS, (size, 6), p=zipf)],
            "place": list(random.normal(size=(size, 8))),
            "day": day, "month": day.month, "year": day.year, "serial": number,
            "invoice_no": number // 10, "token": [f"t{seed}-{n}" for n in number],
        }
    )  # fmt: skip


def spec_of(rows, kind):
    keys = {"features": FEATURES, "time": "day" if "timed" in kind else None}
    if "edges" in kind:
        return {"edges": {"sale": edge(rows, "user", "shop", **keys)}}
    since = {"time": {"from": "sale"}} if "timed" in kind else {}
    made = edge({"sale": rows.id, "user": rows.user}, "sale", "user", **since)
    return {"nodes": {"sale": node(rows, **keys)}, "edges": {"made": made}}


OLD = sales(2000)


@pytest.fixture(scope="module", params=["nodes", "timed edges"])
def drift(request):
    trained = read(spec_of(OLD, request.param))
    assert json.loads(json.dumps(trained.readings, allow_nan=False)) == trained.readings

    def warnings(*parts):
        found = read_again(spec_of(pd.concat(parts), request.param), trained).warnings
        return [warning for warning in found if warning.startswith("Drift")]

    return warnings


def shuffled(*parts):
    return pd.concat(parts).sample(frac=1, random_state=0)


def test_the_same_kind_of_data_gives_no_alarm(drift):
    assert drift(OLD) == drift(shuffled(OLD)) == drift(OLD.sample(200, random_state=0)) == []
    for seed, size in enumerate([30, 60, 300, 2040, 2300], 1):
        assert drift(sales(size, 2000, seed)) == []
        assert drift(OLD, sales(size, 2000, seed)) == []
        assert drift(shuffled(OLD, sales(size, 2000, seed)).sort_values("amount")) == []
    assert drift(sales(2040, seed=9)) == []


def test_a_handful_of_odd_rows_gives_no_alarm(drift):
    odd = sales(10, 2000).assign(amount=1e6, country="XX")
    assert drift(odd) == drift(OLD, odd) == []


CHANGES = {
    "amount": (lambda rows: rows.amount * 3, "has a median of"),
    "returns": (lambda rows: rows.returns + 1, "has a median of 1 "),
    "country": (lambda rows: "IT", "'IT' makes up 100% of the values, against 11% in training"),
    "labels": (lambda rows: "x|y|a", "67% of the values are unseen in training, such as 'x', 'y'"),
    "note": (lambda rows: "ganz andere worte", "100% of the values are unseen"),
    "place": (lambda rows: rows.place + 2, "distance from the mean"),
}


@pytest.mark.parametrize("column", CHANGES)
def test_a_changed_column_is_named_also_where_only_new_rows_have_changed(drift, column):
    change, said = CHANGES[column]
    (whole,) = drift(OLD.assign(**{column: change}))
    assert "sale" in whole and f"'{column}'" in whole and "all 2,000 rows" in whole
    assert said in whole
    new = sales(200, 2000).assign(**{column: change})
    for parts in ([OLD, new], [new, OLD], [shuffled(OLD, new)]):
        (found,) = drift(*parts)
        assert f"'{column}'" in found and "the 200 " in found


def test_emptied_cells_and_a_few_wild_values_are_noticed(drift):
    (emptied,) = drift(OLD, sales(100, 2000).assign(amount=np.nan))
    assert "100% of the cells are empty, against 0% in training" in emptied
    (wild,) = drift(OLD.assign(amount=OLD.amount.where(OLD.id % 5 > 0, -999)))
    assert "20% of the values are far outside the range of training" in wild


def test_a_trend_that_training_had_is_no_drift():
    def spec(size):
        return spec_of(sales(size).assign(amount=np.arange(size) * 0.7), "timed nodes")

    assert not any("Drift" in line for line in read_again(spec(1500), read(spec(1000))).warnings)


def test_prediction_tells_of_drift_but_not_of_held_out_rows(tmp_path, caplog):
    def graph(rows):
        spec = spec_of(rows.assign(y=rows.id % 2), "timed nodes")
        spec["nodes"]["sale"]["features"] = {"amount": "numeric", "country": "category"}
        predict = {"node": "sale", "column": "y", "split": {"by": "time"}}
        return heddle.load_graph(spec | {"predict": predict})

    rows = pd.concat([sales(320), sales(80, 320).assign(amount=500, country="US")])
    run = train(graph(rows), tmp_path / "run", epochs=1)
    run.predict()
    assert "Drift" not in caplog.text
    run.predict(graph(pd.concat([rows, sales(100, 400).assign(country="BR")])))
    assert caplog.text.count("Drift") == 1 and "such as 'BR'" in caplog.text


def test_a_run_without_profiles_reads_newer_data():
    trained = read(spec_of(sales(100), "nodes"))
    del trained.readings["profiles"]
    newer = read_again(spec_of(sales(100).assign(amount=0), "nodes"), trained)
    assert newer.nodes["sale"].dense.shape == trained.nodes["sale"].dense.shape
    assert not newer.warnings
