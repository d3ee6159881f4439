"""Tables of labels, and forecasts."""

import numpy as np
import pandas as pd
import pytest

import heddle
from heddle.data.dataset import TEST, TRAIN, VALID
from heddle.questions import labels, windows
from heddle.runtime.errors import HeddleError
from tests.specs import edge, examples, node, read, read_again
from tests.tables import dataset_of, graph_of, table

USERS = [f"u{i}" for i in range(10)]
DAY = 86_400


def with_labels(columns, **keys):
    bought = {"user": USERS, "item": ["x"] * 10, "t": range(10)}
    predict = {"node": "user", "file": pd.DataFrame(columns), "id": "who", "column": "y"}
    predict |= {"horizon": 0} if "time" in keys else {}
    return {"edges": {"bought": edge(bought, "user", "item", time="t")}, "predict": predict | keys}


def at_ten_times(y=(0, 1), **columns):
    times = np.repeat(np.arange(10) * 10, 10)
    return {"who": USERS * 10, "at": times, "y": list(y) * (100 // len(y))} | columns


def splits_by_time(raw):
    return {time: split for (_, time), (_, split) in sorted(examples(raw).items())}


@pytest.mark.parametrize(
    ("y", "kind"),
    [
        ((0, 1), "binary"),
        ("abcd", "multiclass"),
        ((0.5, 2, 3, 4), "regression"),
        ((["a"], ["a", "b"]), "multilabel"),
    ],
)
def test_timed_labels_of_every_kind_split_by_time_and_stay_out_of_the_graph(y, kind):
    spec = with_labels(at_ten_times(y), time="at")
    raw = read(spec)
    assert (raw.target.labels.kind, heddle.load_graph(spec).recipe) == (kind, "forecast")
    assert list(splits_by_time(raw).values()) == ["train"] * 8 + ["valid", "test"]
    assert list(raw.nodes) == ["item", "user"] and len(raw.edges) == 1 and not raw.warnings
    assert raw.nodes["user"].embedding_min_degree is None
    assert (
        read(spec | {"nodes": {"user": {"embedding": True}}}).nodes["user"].embedding_min_degree
        == 0
    )


@pytest.mark.parametrize(
    ("split", "expected"),
    [
        (None, "train " * 6 + "unused valid unused test"),
        (
            {"by": "time", "valid": 40, "test": 80},
            "train " * 3 + "unused valid valid valid unused test test",
        ),
        ("fold", "train " * 3 + "unused valid valid valid unused test test"),
    ],
)
def test_an_example_whose_window_reaches_the_next_split_is_left_out(split, expected):
    fold = np.repeat(["train", "valid", "test"], [40, 40, 20])
    raw = read(with_labels(at_ten_times(fold=fold), time="at", horizon=20, split=split))
    assert list(splits_by_time(raw).values()) == expected.split()
    assert raw.target.horizon == 20
    assert any(note.startswith("Left out") and "window ends after" in note for note in raw.notes)


def test_a_random_split_of_timed_labels_gets_a_warning():
    raw = read(with_labels(at_ten_times(), time="at", horizon=10, split="random"))
    assert "random although predict has" in raw.warnings[0] and (raw.target.split > 0).all()


@pytest.mark.parametrize("keys", [{}, {"time": "at", "split": "random"}])
def test_a_random_split_of_labels_follows_ids_and_times(keys):
    table = pd.DataFrame(at_ten_times()).head(100 if keys else 10)
    raw = read(with_labels(table, **keys))
    assert examples(raw) == examples(
        read(with_labels(table.sample(frac=1, random_state=0), **keys))
    )
    assert raw.target.split_at_random and (raw.target.time is None) == (not keys)


def test_unknown_ids_in_labels_are_refused_or_dropped():
    table = {"who": [*USERS, "nobody"], "y": [0, 1] * 5 + [0]}
    with pytest.raises(HeddleError, match=r"row 11.*no user 'nobody'.*dangling: drop"):
        read(with_labels(table))
    raw = read(with_labels(table, dangling="drop"))
    assert (
        len(examples(raw)) == 10 and "predict: dropped 1 rows that name an unknown id." in raw.notes
    )


def test_a_table_of_labels_is_never_an_input():
    spec = with_labels(at_ten_times(), time="at")
    spec["edges"]["asked"] = edge(spec["predict"]["file"], "who", "at")
    with pytest.raises(HeddleError, match=r"edges.asked: .* is the table of labels"):
        read(spec)


def test_prediction_needs_no_table_of_labels(tmp_path):
    spec = with_labels(at_ten_times(), time="at")
    for entry, name in ((spec["predict"], "labels.csv"), (spec["edges"]["bought"], "bought.csv")):
        entry["file"].to_csv(tmp_path / name, index=False)
        entry["file"] = tmp_path / name
    trained = read(spec)
    assert tmp_path / "labels.csv" in heddle.load_graph(spec).inputs()[1]
    (tmp_path / "labels.csv").unlink()
    assert heddle.load_graph(spec).inputs()[1] == [tmp_path / "bought.csv"]
    for newer in (spec, {"edges": spec["edges"]}):
        raw = read_again(newer, trained, with_labels=False)
        assert raw.target is None and raw.nodes["user"].embedding_min_degree is None


def test_newer_labels_keep_the_stored_type_and_classes():
    def newer(y):
        return with_labels(at_ten_times(y, fold="test"), time="at", split="fold")

    trained = read(with_labels(at_ten_times((0.5, 1, 2, 3)), time="at"))
    assert read_again(newer((0, 1)), trained).target.labels.kind == "regression"
    trained = read(with_labels(at_ten_times("abbb"), time="at"))
    assert read_again(newer("aaab"), trained).target.labels.classes == ("b", "a")
    assert read_again(newer("a"), trained).target.labels.values.all()
    with pytest.raises(HeddleError, match=r"row 2.*'c' is neither of the model's two classes"):
        read_again(newer("ac"), trained)


def random_sales(seed):
    draw = np.random.default_rng(seed)
    sales = pd.DataFrame(
        {
            "user": draw.choice(USERS, 200),
            "item": draw.choice(list("xyz"), 200),
            "t": draw.integers(0, 100, 200),
            "n": draw.choice([-2, 1, 3, 1e9, np.nan], 200),
        }
    )
    items = node({"id": list("xyz"), "price": [1.5, None, 4], "kind": list("aab")})
    return sales, {
        "nodes": {"item": items},
        "edges": {"bought": edge(sales, "user", "item", time="t")},
    }


@pytest.mark.parametrize("seed", range(21))
def test_a_forecast_equals_a_loop_over_its_definition(seed):
    sales, spec = random_sales(seed)
    draw = np.random.default_rng(seed)
    how = ["any", "none", "count", "sum", "mean", "min", "max"][seed % 7]
    question = {"of": "bought", "aggregate": how}
    rows = sales.merge(spec["nodes"]["item"]["file"], left_on="item", right_on="id")
    if seed % 7 > 2:
        question["column"] = "n" if seed % 3 else "price"
    if seed % 2:
        question["where"] = {"kind": "a", "n": {"not": -2}}
        rows = rows[(rows.kind == "a") & (rows.n != -2)]
    if seed >= 14 and seed % 7 > 1:
        question["above"] = 2
    horizon, every, active = draw.choice([7, 10]), draw.choice([3, 10, 13]), draw.choice([0, 5, 20])
    spec["predict"] = {
        "node": "user", "forecast": question, "horizon": horizon, "every": every,
        "active_within": active or None, "split": {"by": "time", "valid": 35, "test": 70},
    }  # fmt: skip
    expected = {}
    for t in range(70 % every, 100, every):
        for user, own in rows.groupby("user"):
            past = own[(own.t <= t) & (own.t > t - (active or 999))]
            window = own[(own.t > t) & (own.t <= t + horizon)]
            label = {"any": len(window) > 0, "none": len(window) == 0, "count": len(window)}.get(
                how
            )
            label = window[question["column"]].agg(how) if label is None else label
            if len(past) and t + horizon <= sales.t.max() and not np.isnan(label):
                expected[user, t] = float(label > 2 if "above" in question else label)
    raw = read(spec)
    assert {key: label for key, (label, _) in examples(raw).items()} == pytest.approx(expected)
    is_class = how in ("any", "none") or "above" in question
    assert raw.target.labels.classes == (("0", "1") if is_class else ())


def test_a_forecast_takes_times_from_the_other_end_and_steps_back_from_the_last_window():
    orders = node(
        {"id": range(12), "day": pd.date_range("2024-01-01 09:00", periods=12)}, time="day"
    )
    placed = edge({"order": range(12), "user": list("ab") * 6}, "order", "user")
    question = {"node": "user", "forecast": {"of": "placed", "aggregate": "count"}, "horizon": "3d"}
    raw = read({"nodes": {"order": orders}, "edges": {"placed": placed}, "predict": question})
    start = pd.Timestamp("2024-01-01").timestamp()
    assert {(user, (t - start) / DAY): row for (user, t), row in examples(raw).items()} == {
        ("a", 2): (2, "train"), ("b", 2): (1, "train"), ("a", 5): (1, "valid"),
        ("b", 5): (2, "valid"), ("a", 8): (2, "test"), ("b", 8): (1, "test"),
    }  # fmt: skip
    assert "valid from 2024-01-06, test from 2024-01-09" in raw.target.protocol


def test_a_symmetric_edge_counts_once_for_each_end():
    met = edge(
        {"p": list("abaaaa"), "q": list("babbbb"), "t": [0, 1, 1, 2, 2, 3]}, "p", "q", time="t"
    )
    met |= {"dst": {"type": "p", "column": "q"}, "symmetric": True}
    question = {"node": "p", "forecast": {"of": "met", "aggregate": "count"}, "horizon": 1}
    found = examples(read({"edges": {"met": met}, "predict": question}))
    assert {key: label for key, (label, _) in found.items()} == {
        (p, t): 1 for p in "ab" for t in range(3)
    }


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"horizon": None}, "predict.horizon: this key needs a value"),
        ({"horizon": "30d"}, "predict.horizon: '30d' is not a number"),
        ({"horizon": 500}, "gives no examples. The data runs from"),
        ({"every": 1e-9}, "limit of 100,000"),
        ({"column": "n"}, "predict.column: this key does not go with a forecast"),
        ({"split": {"by": "time", "valid": 70, "test": 60}}, "`valid` must be earlier"),
        ({"split": {"by": "time", "valid": 60, "test": 65}, "every": 5}, "one `horizon` apart"),
        ({"split": {"by": "time", "valid": 60, "test": 200}}, "the test split empty"),
        ({"forecast": {"of": "bough", "aggregate": "any"}}, "Did you mean 'bought'"),
        ({"forecast": {"of": "bought", "aggregate": "sum"}}, "forecast.column: sum, mean"),
        ({"forecast": {"of": "bought", "aggregate": "sum", "column": "pric"}}, "mean 'price'"),
        ({"forecast": {"of": "bought", "aggregate": "count", "above": 99}}, "every label is 0"),
    ],
)
def test_mistakes_in_a_forecast(keys, message):
    question = {"node": "user", "forecast": {"of": "bought", "aggregate": "any"}, "horizon": 10}
    with pytest.raises(HeddleError, match=message):
        read(random_sales(0)[1] | {"predict": question | keys})


def test_labels_that_outgrow_memory_are_refused(monkeypatch):
    for module in (windows, labels):
        monkeypatch.setattr(module, "memory_limit", lambda: 500)
    question = {"node": "user", "forecast": {"of": "bought", "aggregate": "any"}, "horizon": 10}
    with pytest.raises(HeddleError, match="examples do not fit in memory"):
        read(random_sales(0)[1] | {"predict": question})
    with pytest.raises(HeddleError, match="2 tags on 100 rows do not fit in memory"):
        read(with_labels(at_ten_times((["a"], ["b"])), time="at"))


@pytest.mark.parametrize(
    ("split", "dates"), [({}, (79, 89)), ({"test": 70}, (60, 70)), ({"valid": 50}, (50, 89))]
)
def test_a_link_forecast_gets_both_dates(split, dates):
    sales = edge({"user": list("ab"), "item": list("xy"), "t": [0, 99]}, "user", "item", time="t")
    question = {"edge": "bought", "horizon": 10, "repeats": True, "split": {"by": "time"} | split}
    spec = {"edges": {"bought": sales}, "predict": question}
    choice = read(spec).target
    assert (choice.rule.by, choice.rule.valid, choice.rule.test) == ("time", *dates)
    assert (choice.horizon, choice.every, choice.repeats) == (10, 10, True)
    assert heddle.load_graph(spec).recipe == "link_forecast"


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("repeats", [False, True])
@pytest.mark.parametrize("every", [3, 10, 13])
def test_a_link_forecast_equals_a_loop_over_its_definition(symmetric, repeats, every):
    draw = np.random.default_rng(every)
    rows = pd.DataFrame({end: draw.integers(30, size=300) for end in "sd"})
    rows["t"] = draw.integers(100, size=300)
    split = {"by": "time", "valid": 60, "test": 85}
    question = {"edge": "met", "horizon": 10, "every": every, "repeats": repeats, "split": split}
    met = table(rows, "user", "user", time="t", symmetric=symmetric)
    dataset = dataset_of(graph_of({"met": met}, question))
    if symmetric:
        rows = pd.concat([rows, rows.rename(columns={"s": "d", "d": "s"})])
    rows = rows[rows.s != rows.d].astype({"s": str, "d": str})
    training = dict.fromkeys((t for t in range(60, rows.t.min() - 1, -every) if t <= 50), TRAIN)
    expected = []
    for t, part in (training | {60: VALID, 85: TEST}).items():
        past, window = rows[rows.t <= t], rows[(rows.t > t) & (rows.t <= t + 10)]
        pairs = set(zip(window.s, window.d, strict=True))
        pairs -= set() if repeats else set(zip(past.s, past.d, strict=True))
        expected += [(*pair, t, part, t + 10) for pair in pairs]
    made = dataset.examples
    columns = *map(dataset.ids_at, made.nodes), made.time, made.split, made.known_at
    assert sorted(zip(*(column.tolist() for column in columns), strict=True)) == sorted(expected)


@pytest.mark.parametrize("horizon", [None, 2])
def test_a_label_is_known_as_its_window_ends_or_just_after_its_time(horizon):
    keys = {"time": "at"} | ({"horizon": horizon} if horizon else {})
    made = dataset_of(heddle.load_graph(with_labels(at_ten_times(), **keys))).examples
    time = made.time.numpy()
    expected = time + horizon if horizon else np.nextafter(time, np.inf)
    assert made.known_at.tolist() == expected.tolist()
