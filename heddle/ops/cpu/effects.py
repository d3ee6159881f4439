"""The kernel of running effects. `features/providers/running_effects.py` has their definition."""

import numpy as np

from heddle.ops.cpu.runtime import Kernel


@Kernel
def run_effects(
    ends: np.ndarray,
    time: np.ndarray,
    values: np.ndarray,
    rates: np.ndarray,
    signs: np.ndarray,
    effects: np.ndarray,
) -> np.ndarray:
    """float32 `[events, 2, columns, kinds]`: the effects of each event's ends after its time.

    Args:
        ends: `[events, 2]`, rows of `effects`. The events are in order of time.
        values: `[events, columns]`, centred. NaN moves nothing.
        rates, signs: `[kinds]`. The sign is that of the second end.
        effects: float32 `[nodes, columns, kinds]`, which start as given and are updated.
    """
    _, columns, kinds = effects.shape
    after = np.empty((len(time), 2, columns, kinds), np.float32)
    errors, counts = np.zeros(effects.shape), np.zeros(effects.shape[:2], np.int64)
    start = 0
    while start < len(time):
        stop = start + 1
        while stop < len(time) and time[stop] == time[start]:
            stop += 1
        for event in range(start, stop):
            a, b = ends[event, 0], ends[event, 1]
            for column in range(columns):
                value = values[event, column]
                if not np.isnan(value):
                    counts[a, column] += 1
                    counts[b, column] += 1
                    for k in range(kinds):
                        error = value - effects[a, column, k] - signs[k] * effects[b, column, k]
                        errors[a, column, k] += error
                        errors[b, column, k] += signs[k] * error
        for event in range(start, stop):
            for end in range(2):
                node = ends[event, end]
                for column in range(columns):
                    count, counts[node, column] = counts[node, column], 0
                    for k in range(kinds):
                        if count:
                            step = rates[k]
                            if count > 1:
                                step = (1 - (1 - 2 * step) ** count) / (2 * count)
                            effects[node, column, k] += step * errors[node, column, k]
                            errors[node, column, k] = 0
                        after[event, end, column, k] = effects[node, column, k]
        start = stop
    return after
