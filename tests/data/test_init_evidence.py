"""`heddle-init` on exports whose names mislead, and on the layouts of the field's libraries."""

import numpy as np
import pandas as pd
import pytest

from heddle.ingest.init.proposal import write_proposal
from heddle.runtime.errors import HeddleError
from tests.data.test_init import PAIRS, N, Proposal, days, draw, lines, propose, tagged
from tests.specs import named_edges

__all__ = ["propose"]
ROWS = 400
WHO, DAY = draw(N, ROWS), np.arange(ROWS) * 3 // 4
CUSTOMERS = {"customer_id": tagged("c", range(N)), "age": draw(13, N, 20)}


def orders(**more):
    keys = {"customer_id": tagged("c", WHO), "product_id": tagged("p", draw(12, ROWS))}
    return keys | {"date": days(DAY)} | more


def test_values_outweigh_a_name(propose):
    products = {"id": tagged("p", range(12)), "price": draw(5, 12) + 0.5}
    sales = orders()
    sales["customer_id"], sales["product_id"] = sales["product_id"], sales["customer_id"]
    found = propose({"customers.csv": CUSTOMERS, "products.csv": products, "sales.csv": sales})
    assert found.edges["sales"]["src"] == {"type": "customer", "column": "product_id"}
    assert found.counts == {"customer": N, "product": 12}


def test_times_tell_which_of_two_ranges_a_key_is_from(propose):
    random = np.random.default_rng(0)
    made = {name: random.integers(0, 300, N) for name in ("ants", "bees")}
    files = {f"{name}.csv": {"id": range(N), "on": days(day)} for name, day in made.items()}
    when = made["bees"][WHO] + random.integers(0, 60, ROWS)
    found = propose(files | {"log.csv": {"x": WHO, "size": draw(7, ROWS) / 2, "on": days(when)}})
    assert found.edges["log"]["src"] == {"type": "bee", "column": "x"}


def test_a_flag_or_one_shared_value_is_no_key(propose):
    found = propose(
        {
            "customers.csv": CUSTOMERS
            | {"live": ["TRUE"] * N, "shelf_code": ["1", *tagged("s-", range(N - 1))]},
            "invoices.csv": {
                "id": ["i1", "i2"],
                "customer_id": ["x1", "x2"],
                "live": ["TRUE", "FALSE"],
            },
            "devices.csv": {"device_id": [1], "product_id": ["p3"]},
            "orders.csv": orders(),
        }
    )
    assert found.sizes == {("customer", "product"): ROWS, ("device", "product"): 1}
    assert found.nodes["invoice"]["id"] == "id"
    assert "'customer_id': not joined to customers.csv" in found.said


@pytest.mark.parametrize("code", ["Customer ID", "customer_code", "mrn"])
def test_a_name_beside_a_code_is_no_second_key(propose, code):
    sales = orders(
        **{"Customer Name": [f"Ann Lee{chr(97 + i % 19)}{'xy'[i // 19 % 2]}" for i in WHO]}
    )
    sales[code] = sales.pop("customer_id")
    found = propose({"sales.csv": sales})
    assert sorted(found.counts.values()) == [12, N]
    assert list(found.sizes.values()) == [ROWS]


def test_a_shop_s_export_links_addresses_to_products(propose):
    order, item = np.arange(ROWS) // 2, draw(12, ROWS)
    export = {
        "Name": tagged("#", 1000 + order),
        "Email": [f"c{who}@example.com" for who in WHO[order]],
        "Created at": days(order),
        "Lineitem sku": tagged("SKU-", item),
        "Vendor": [f"Maker {'XYZ'[i % 3]}" for i in item],
        "Phone": [f"+1555010{who:04}" if who % 9 == 0 else "" for who in WHO[order]],
    }
    found = propose({"orders_export.csv": export})
    assert found.sizes == {("customer", "product"): ROWS}
    assert next(found.forecasts())[0]["node"] == "customer"


def test_amounts_and_codes_are_told_by_their_values(propose):
    codes = np.random.default_rng(0).integers(10**7, 10**9, 45)[draw(45, ROWS)]
    found = propose({"orders.csv": orders(value_as_number=draw(300, ROWS) / 10, what=codes)})
    assert found.edges["orders"]["features"] == {"value_as_number": "numeric", "what": "category"}


@pytest.mark.parametrize("name", ["date", "x"])
def test_six_digits_that_are_all_dates_are_the_time(propose, name):
    sales = orders()
    del sales["date"]
    sales[name] = pd.date_range("1999-06-01", periods=ROWS).strftime("%y%m%d")
    found = propose({"orders.csv": sales})
    assert (found.edges["orders"]["time"], found.edges["orders"]["date_format"]) == (name, "%y%m%d")
    assert np.ptp(next(iter(found.graph.edges.values())).time) == (ROWS - 1) * 86_400


def test_letters_that_name_several_zones_get_a_zone_and_a_doubt(propose):
    stamps = pd.date_range("2024-01-01 12:00", periods=ROWS, tz="Europe/London")
    found = propose({"orders.csv": orders(date=stamps.strftime("%Y-%m-%d %H:%M:%S %Z"))})
    assert found.edges["orders"]["time_zone"] == "Europe/London"
    assert "'date': its letters name several time zones" in found.said


def test_rounded_ids_stop_the_training_that_follows(tmp_path):
    sales = orders(customer_id=[f"5.4000{who % 10}E+12" for who in WHO])
    pd.DataFrame(sales).to_csv(tmp_path / "orders.csv", index=False)
    path = write_proposal(tmp_path)
    assert "'customer_id': settle this before training" in path.read_text()
    with pytest.raises(HeddleError, match="lost its last digits"):
        Proposal.read(path)


def test_monthly_rows_get_a_horizon_in_months(propose):
    months = pd.date_range("2022-01-01", periods=20, freq="MS").strftime("%Y-%m-%d")
    who = np.tile(tagged("c", range(N)), 4)
    labels = {"customer_id": who, "date": months[14:18].repeat(N), "label": draw(2, 4 * N)}
    found = propose({"orders.csv": orders(date=months[draw(20, ROWS)]), "labels.csv": labels})
    assert found.yaml["predict"]["horizon"] == next(found.forecasts())[0]["horizon"] == "1mo"


@pytest.mark.parametrize(("store", "number"), [("store_id", "customer_no"), ("x", "y")])
def test_an_id_of_several_columns(propose, store, number):
    def key(who):
        return {store: np.minimum(who // 9, 3) + 1, number: who - 9 * np.minimum(who // 9, 3) + 1}

    sales = orders() | key(WHO)
    del sales["customer_id"]
    found = propose(
        {"customers.csv": key(np.arange(N)) | {"age": draw(7, N, 30)}, "orders.csv": sales}
    )
    assert found.nodes["customer"]["id"] == found.edges["orders"]["src"]["key"] == [store, number]
    assert (found.counts["customer"], found.sizes["customer", "product"]) == (N, ROWS)


def test_two_keys_that_are_unique_together_are_not_one_id(propose):
    rated = {"user_id": PAIRS[:, 0], "film_id": PAIRS[:, 1], "stars": draw(5, len(PAIRS))}
    tags = {key: cells[draw(30, 50)] for key, cells in rated.items()}
    assert propose({"ratings.csv": rated, "tags.csv": tags}).counts == {"user": N, "film": N}


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
@pytest.mark.parametrize("declares", [True, False])
def test_each_key_joins_the_column_that_it_refers_to(database, declares, tmp_path):
    number, who = draw(N, N), np.r_[WHO, [3] * 9]
    by_id, by_number = (f"REFERENCES customers ({key})" * declares for key in ("id", "number"))
    database.run(
        "CREATE TABLE customers (id INT PRIMARY KEY, number INT UNIQUE, age INT)",
        f"CREATE TABLE orders (customer_number INT {by_number}, shop_id INT)",
        f"CREATE TABLE visits (customer_id INT {by_id}, shop_id INT)",
        "INSERT INTO customers VALUES "
        + ", ".join(f"({i}, {number[i]}, {i % 7})" for i in range(N)),
        "INSERT INTO orders VALUES " + ", ".join(f"({number[i]}, {i % 5})" for i in who),
        "INSERT INTO visits VALUES " + ", ".join(f"({i}, {i % 5})" for i in who),
    )
    found = Proposal(database.location, tmp_path / "graph.yaml")
    assert found.edges["orders"]["src"]["to"] == "number"
    ordered, visited = found.graph.edges.values()
    assert sorted(ordered.src) == sorted(visited.src)


@pytest.mark.parametrize(("prefix", "mark", "fewest"), [("", " ", 2), ("n", ",", 2), ("", "\t", 6)])
def test_a_node_and_all_of_its_neighbours_on_one_line(propose, prefix, mark, fewest):
    random = np.random.default_rng(0)
    sizes = random.integers(fewest, 7, N)
    rows = [
        tagged(prefix, [i, *100 + random.permutation(60)[:size]]) for i, size in enumerate(sizes)
    ]
    found = propose({"likes.txt": lines(rows, mark)})
    assert list(found.sizes.values()) == [sizes.sum()]


@pytest.mark.parametrize(
    "header", ["user_id:token\titem_id_list:token_seq\ttime_list:float_seq", "user\titems\twhen"]
)
def test_lists_of_items_with_lists_of_times(propose, header):
    rows = [np.flatnonzero(who == WHO)[: 1 + who % 7] for who in range(N)]
    cells = [
        (who, " ".join(map(str, 100 + r % 50)), " ".join(map(str, 17 * 10**8 + 999 * r)))
        for who, r in enumerate(rows)
    ]
    (edges,) = propose({"shop.tsv": f"{header}\n" + lines(cells, "\t")}).graph.edges.values()
    assert sorted(edges.time) == sorted(17 * 10**8 + 999 * np.concatenate(rows))


def test_dated_triples_without_a_header(propose):
    facts = zip(WHO, draw(5, ROWS), draw(N, ROWS)[::-1], 24 * DAY, [0] * ROWS, strict=True)
    (entry,) = propose({"facts.txt": lines(facts, "\t")}).edges.values()
    assert [entry["src"], entry["dst"]] == [{"type": "entity", "column": c} for c in "02"]
    assert (entry["relation"], entry["time"]) == ("1", "3")


def test_the_short_headers_of_temporal_graph_libraries(propose):
    rows = zip(
        range(ROWS),
        WHO,
        draw(9, ROWS, N),
        1.0 * np.arange(ROWS),
        [0] * ROWS,
        range(1, ROWS + 1),
        strict=True,
    )
    found = propose({"ml_chat.csv": ",u,i,ts,label,idx\n" + lines(rows)})
    assert (found.sizes, found.edges["ml_chat"]["time"]) == ({("user", "item"): ROWS}, "ts")


@pytest.mark.parametrize(("name", "marks"), [("label", (1, -1)), ("y", (1, 0)), ("", (1, -1))])
def test_triples_that_are_marked_false_are_left_out(propose, name, marks):
    rows = [(f"e{a}", f"r{i % 3}", f"e{b}", marks[i % 4 == 0]) for i, (a, b) in enumerate(PAIRS)]
    found = propose(
        {"facts.tsv": f"head\trelation\ttail\t{name}\n" * bool(name) + lines(rows, "\t")}
    )
    assert sum(len(edges.src) for edges in found.graph.edges.values()) == 60


def test_mask_columns_give_the_split(propose):
    part = np.repeat([0, 1, 2], [8, 8, 24])
    masks = {f"{name}_mask": part == at for at, name in enumerate(["train", "val", "test"])}
    nodes = {"node_id": range(N), "label": draw(2, N), **masks, "size": draw(7, N)}
    found = propose(
        {"nodes.csv": nodes, "edges.csv": {"src_id": PAIRS[:, 0], "dst_id": PAIRS[:, 1]}}
    )
    assert found.nodes["node"]["features"] == {"size": "numeric"}
    assert list(found.yaml["predict"]["split"].values()) == list(masks)


@pytest.mark.parametrize("name", ["accepted_answer_id", "x"])
def test_a_key_to_later_rows_is_left_out_and_their_time_is_kept(propose, name):
    question = draw(100, 250)
    first = np.unique(question, return_index=True)[1]
    posts = {"id": tagged("q", range(100)), "user_id": draw(20, 100), "made": days(range(100))}
    answers = {"id": tagged("a", range(250)), "question_id": tagged("q", question)}
    answers |= {"user_id": draw(20, 250), "made": days(question + draw(30, 250, 1))}
    found = propose({"questions.csv": posts | {name: tagged("a", first)}, "answers.csv": answers})
    assert found.nodes["answer"]["time"] == "made"
    assert ("question", "answer") not in found.sizes
    assert f"'{name}': it names later rows" in found.said


def test_columns_that_sum_up_later_rows_are_left_out_whatever_they_are_called(propose):
    random = np.random.default_rng(0)
    who, day, paid = (random.integers(0, most, 2000) for most in (500, 300, 90))
    last = np.zeros(500, int)
    np.maximum.at(last, who, day)
    customers = {
        "id": tagged("c", range(500)),
        "age": draw(50, 500, 18),
        "p": np.bincount(who, paid, 500),
    }
    customers |= {"q": 300 - last, "r": np.where(last > 250, "hot", "cold"), "s": days(last)}
    sales = {"customer_id": tagged("c", who), "date": days(day), "paid": paid}
    found = propose({"customers.csv": customers, "sales.csv": sales})
    assert found.nodes["customer"] | {"file": ""} == {
        "file": "",
        "id": "id",
        "features": {"age": "numeric"},
    }


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"x": ["2024-12-15 05:07:09"] * N},
        {"review_id": range(N), "words": draw(9, N), "colour": tagged("k", draw(3, N))},
    ],
)
def test_rows_without_a_time_of_their_own_are_never_called_static(propose, more):
    reviews = {key: cells[:N] for key, cells in orders().items() if key != "date"}
    found = propose({"orders.csv": orders(), "reviews.csv": reviews | more})
    assert not {"time", "static"} & found.edges["reviews"].keys()
    assert "reviews.csv: it has no time" in found.said


def test_rows_do_not_take_the_time_at_which_their_customer_came(propose):
    people = {"x": tagged("c", range(N)), "y": days(-draw(N, N))}
    notes = {"x": tagged("c", draw(N, 90)), "stars": draw(5, 90)}
    found = propose({"zed.csv": people, "orders.csv": orders(), "notes.csv": notes})
    assert found.nodes["zed"]["time"] == "y"
    assert "time" not in found.edges["notes"]


def test_a_label_without_a_time_beside_dated_rows_is_only_offered(propose):
    found = propose({"customers.csv": CUSTOMERS | {"churned": draw(2, N)}, "orders.csv": orders()})
    assert "predict" not in found.yaml
    assert "# predict: {node: customer, column: churned, static: true}" in found.text


def test_no_horizon_is_guessed_for_a_label_that_never_changes(tmp_path):
    labels = {"customer_id": np.tile(tagged("c", range(N)), 5), "label": np.tile(draw(2, N), 5)}
    pd.DataFrame(labels | {"date": days(np.arange(5).repeat(N) * 7)}).to_csv(
        tmp_path / "labels.csv", index=False
    )
    pd.DataFrame(orders()).to_csv(tmp_path / "orders.csv", index=False)
    with pytest.raises(HeddleError, match="horizon"):
        Proposal(tmp_path)
    assert "the horizon is unknown" in (tmp_path / "graph.yaml").read_text()


@pytest.mark.parametrize(("cut", "start"), [(300, 0), (300, 250), (200, 200)])
@pytest.mark.parametrize("referred_to", [False, True])
def test_exports_that_repeat_or_continue_each_other_are_one_table(propose, cut, start, referred_to):
    rows = pd.DataFrame(orders(order_id=tagged("o", range(ROWS))))
    files = {"orders/old.csv": rows[:cut], "orders/new.csv": rows[start:]}
    returns = {"order_id": tagged("o", draw(90, 120)), "shop_id": draw(4, 120)}
    found = propose(files | ({"returns.csv": returns} if referred_to else {}))
    assert found.sizes["order" if referred_to else "customer", "product"] == ROWS


def test_matches_link_two_teams_and_their_scores_are_known_after(propose):
    home, away = tagged("Team ", WHO), tagged("Team ", draw(N, ROWS, 1))
    teams = {"home_team": home, "away_team": away, "country": tagged("Team ", draw(N, ROWS, 2))}
    found = propose({"games.csv": teams | {"date": days(DAY), "home_score": draw(5, ROWS)}})
    games = found.edges["games"]
    assert (games["src"]["column"], games["dst"]["column"]) == ("home_team", "away_team")
    assert games["features"]["home_score"] == {"type": "numeric", "known": "after"}


@pytest.mark.parametrize(
    ("spelling", "zeros"), [("%d%m%y", ""), ("%m%d%Y", ""), ("%d%m%Y", "0"), ("%y%m%d", "0")]
)
def test_digits_are_dates_in_any_order_and_without_their_first_zero(propose, spelling, zeros):
    dates = pd.Timestamp("2005-03-01") + pd.to_timedelta(DAY, "D")
    found = propose({"orders.csv": orders(date=dates.strftime(spelling).str.lstrip(zeros))})
    (edges,) = found.graph.edges.values()
    assert np.array_equal(edges.time, dates.as_unit("s").asi8)


@pytest.mark.parametrize(
    ("cells", "why"),
    [(tagged("wk ", DAY), "not read as dates"), (np.where(WHO % 3, days(DAY), ""), "is empty in")],
)
def test_a_date_that_is_not_taken_as_the_time_is_named(propose, cells, why):
    found = propose({"orders.csv": orders(date=cells)})
    assert "time" not in found.edges["orders"] and why in found.said


@pytest.mark.parametrize("marks", [(1, 0), ("live", "sandbox")])
def test_a_flag_that_is_unique_in_two_rows_is_no_id(propose, marks):
    invoices = {"id": ["i1", "i2"], "customer_id": ["c1", "c1"], "livemode": marks}
    customers = CUSTOMERS | {"livemode": [marks[0]] * N}
    found = propose({"customers.csv": customers, "invoices.csv": invoices})
    assert found.nodes["invoice"]["id"] == "id" and found.sizes == {("invoice", "customer"): 2}


def test_a_code_with_a_name_is_a_key_whatever_it_is_called(propose):
    visits = {"visit_id": range(ROWS), "MRN": tagged("PT", WHO), "Patient": tagged("Ann ", WHO)}
    found = propose({"visits.csv": visits | {"clinic_id": draw(8, ROWS), "date": days(DAY)}})
    assert sorted(found.counts.values()) == [8, N]


@pytest.mark.parametrize("described", [True, False])
def test_numbers_within_a_branch_are_one_key_or_a_doubt(propose, described):
    sales = orders(**{"Branch": WHO % 4 + 1, "Member Number": WHO // 4 + 1})
    del sales["customer_id"]
    found = propose({"sales.csv": sales | ({"age": 20 + WHO} if described else {})})
    assert found.counts["member"] == (N if described else N // 4)
    assert ("if each branch counts from the start" in found.said) != described


def test_a_declared_key_of_several_columns(database, tmp_path):
    customers = ", ".join(f"({i}, {i % 4}, {i // 4}, {20 + i % 7})" for i in range(N))
    database.run(
        "CREATE TABLE people (id INT PRIMARY KEY, a INT, b INT, age INT, UNIQUE (a, b))",
        "CREATE TABLE racks (hall INT, bay INT, size INT, PRIMARY KEY (hall, bay))",
        "CREATE TABLE loans (x INT, y INT, p INT, q INT,"
        " FOREIGN KEY (y, x) REFERENCES people (a, b), FOREIGN KEY (p, q) REFERENCES racks)",
        "CREATE TABLE visits (who INT REFERENCES people (id), shop_id INT)",
        f"INSERT INTO people VALUES {customers}",
        "INSERT INTO racks VALUES " + ", ".join(f"({i % 2}, {i // 2}, {i % 5})" for i in range(12)),
        "INSERT INTO loans VALUES "
        + ", ".join(f"({i // 4}, {i % 4}, {i % 2}, {i % 12 // 2})" for i in WHO),
        "INSERT INTO visits VALUES " + ", ".join(f"({i}, {i % 5})" for i in WHO),
    )
    found = Proposal(database.location, tmp_path / "graph.yaml")
    assert found.nodes["rack"]["id"] == ["hall", "bay"]
    loans = [(src, dst) for src, name, dst in named_edges(found.graph) if name == "loans"]
    assert loans == sorted((str(i), f"{i % 2}|{i % 12 // 2}") for i in WHO)


@pytest.mark.parametrize("spelling", ["\u00a3{}", "{}E+00", "({})"])
def test_whole_amounts_are_no_codes(propose, spelling):
    found = propose({"orders.csv": orders(fee=[*map(spelling.format, draw(9, ROWS))])})
    assert found.edges["orders"]["features"] == {"fee": "numeric"}


@pytest.mark.parametrize("above", ["# Exported today\n", "Order,Who,What,\n"])
def test_a_comment_or_headings_above_the_header_lose_no_row(propose, above):
    table = pd.DataFrame({"name": tagged("#", range(1001, 1001 + ROWS))} | orders())
    found = propose({"orders.csv": above + table.to_csv(index=False)})
    assert found.sizes == {("customer", "product"): ROWS}


def test_undated_things_of_a_customer_are_pointed_out(propose):
    devices = {"device_id": tagged("d", range(60)), "customer_id": tagged("c", draw(N, 60))}
    found = propose({"customers.csv": CUSTOMERS, "devices.csv": devices, "orders.csv": orders()})
    assert "device" in found.nodes and "devices.csv: it has no time" in found.said
