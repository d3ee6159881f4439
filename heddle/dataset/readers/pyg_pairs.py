"""A model of PyG's edge labels reads each pair's own `edge_attr`, from a column of that name."""

from typing import Any

from heddle.data.dataset import Dataset, Features

COLUMN = "edge_attr"


def asking_for_edge_attr(dataset: Dataset) -> dict[str, Any]:
    """The data set's readings, with that column as a vector feature if the model takes it."""
    readings = dataset.readings
    for table in dataset.edge_tables:
        if readings.get("own_columns", {}).get(table.name) and table.features.dense is not None:
            state = {"column": COLUMN, "width": table.features.dense.shape[1], "marker": False}
            question = {"edge": table.name, "own": {COLUMN: {"type": "vector"}}}
            return readings | {"question": question, "edge_encoders": {table.name: [state]}}
    return readings


def own_edge_attr(dataset: Dataset, inputs: Features | None) -> Features | None:
    """Without the columns that training found to be copies of the label."""
    kept = next(iter(dataset.readings.get("own_columns", {}).values()), None)
    if kept and inputs and inputs.dense is not None:
        return Features(inputs.dense[:, kept])
    return inputs
