"""A newer graph.yaml that asks another question is refused, and one that asks the same is not."""

import pytest
import yaml

import heddle
from heddle import HeddleError
from heddle.questions.changes import changes_to_predict, describe_predict
from tests.predict.growing_shop import FORECAST, SEGMENT, TABLES, spec_of, trained, write
from tests.serving import serving
from tests.specs import read

RATING = {"edge": "bought", "column": "rating", "type": "numeric"}
NEXT = {"edge": "bought", "horizon": "14d"}


def forecast(**keys):
    return FORECAST | {"forecast": FORECAST["forecast"] | keys}


WEB = forecast(where={"channel": ["web", "shop"]})
CHANGES = [
    (FORECAST, FORECAST | {"horizon": "7d"}, 'horizon was "14d" and is now "7d"'),
    (FORECAST, forecast(aggregate="none"), 'forecast.aggregate was "count" and is now "none"'),
    (FORECAST, forecast(above=0), "forecast.above was not set and is now 0"),
    (FORECAST, FORECAST | {"node": "product"}, 'node was "customer" and is now "product"'),
    (WEB, forecast(where={"channel": "web"}), "forecast.where was"),
    (SEGMENT, SEGMENT | {"column": "other"}, 'column was "segment" and is now "other"'),
    (SEGMENT | {"positive": "a"}, SEGMENT | {"positive": "b"}, 'positive was "a" and is now "b"'),
    (RATING, RATING | {"type": "category"}, 'type was "numeric" and is now "category"'),
    (NEXT | {"repeats": True}, NEXT, "repeats was true and is now not set"),
    ({"edge": "bought"}, {"edge": "knows"}, 'edge was ["bought"] and is now ["knows"]'),
    (FORECAST, FORECAST | {"horizon": "2w", "every": "7d", "split": {"by": "time"}}, None),
    (WEB, forecast(where={"Channel": ["shop", "web"]}), None),
    (SEGMENT, SEGMENT | {"column": "Segment", "type": "category"}, None),
    (SEGMENT | {"positive": "a"}, SEGMENT, None),
    (FORECAST, None, None),
]


def changes(folder, before, now):
    readings = read(write(folder, before, TABLES)).readings
    spec = heddle.load_graph(write(folder, now, TABLES)).spec
    return changes_to_predict(readings, describe_predict(spec, "auto"))


@pytest.mark.parametrize(("before", "now", "message"), CHANGES)
def test_only_what_changes_the_meaning_is_named(tmp_path, before, now, message):
    found = changes(tmp_path, spec_of(before, True), spec_of(now, True))
    assert found.startswith(f"predict.{message}") if message else not found


def test_all_edges_may_gain_a_table(tmp_path):
    before, now = spec_of({"edge": "all"}), spec_of({"edge": "all"})
    del before["edges"]["knows"]
    assert not changes(tmp_path, before, now)


def test_prediction_reload_and_init_from_refuse_it(tmp_path, caplog):
    run, message = trained(tmp_path, spec_of(FORECAST, True)), 'horizon was "14d" and is now "7d"'
    with serving(run.run_dir) as client:
        other = spec_of(FORECAST | {"horizon": "7d"}, True)
        (tmp_path / "data" / "graph.yaml").write_text(yaml.safe_dump(other))
        assert client.post("/reload").status_code == 409
        assert message in caplog.text
    for ask in (run.predict, run.evaluate):
        with pytest.raises(HeddleError, match=f"graph.yaml: .*{message}"):
            ask()
    with pytest.raises(HeddleError, match=f"init_from=.*{message}"):
        heddle.train(init_from=run.run_dir, run_dir=tmp_path / "next")
