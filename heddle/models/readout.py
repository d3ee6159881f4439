"""The end of a timed model: a small network on a seed's history and its last layer's output."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from heddle.data.batch import SeedHistory
from heddle.features.history import HistoryLayout
from heddle.features.provider import ColumnRecord
from heddle.models.weights import listed
from heddle.ops import reference
from heddle.ops.activation import activate
from heddle.ops.cpu import scaling
from heddle.ops.keys import stream_key

MOST_DEVIATIONS = 5
FIRST_AGE, MOST_AGE = "time since the first", 1.0  # A statistic, and its cap in units of time.


class Rates:
    """Divides counts and sums by how long the node has had events, and caps that age. It blanks
    the ages of the 3rd latest event and the like, which a short past cuts off.

    Otherwise they grow with the calendar, and so do predicted totals, even where nothing changes.
    Of no `columns`, it leaves rows as they are.
    """

    def __init__(self, columns: Sequence[ColumnRecord]) -> None:
        ages = {c.events: at for at, c in enumerate(columns) if c.statistic == FIRST_AGE}
        grow = [c.events in ages and not (c.centred or c.is_duration) for c in columns]
        self.ages, self.grow = list(ages.values()), np.flatnonzero(grow).tolist()
        self.gaps = [at for at, column in enumerate(columns) if column.group == "gaps"]
        self.age_of = [ages[columns[at].events] for at in self.grow]
        self.windows = np.array([columns[at].window or np.inf for at in self.grow], np.float32)

    def __call__(self, rows: Any) -> Any:
        """Of an array or a tensor."""
        if not (self.ages or self.gaps):
            return rows
        given = torch.as_tensor(rows)
        rates, windows = given.clone(), torch.as_tensor(self.windows, device=given.device)
        rates[:, self.grow] /= (given[:, self.age_of].nan_to_num(0) + 1).minimum(windows)
        rates[:, self.ages] = given[:, self.ages].clamp(max=MOST_AGE)
        rates[:, self.gaps] = 0
        return rates if isinstance(rows, Tensor) else rates.numpy()


class Scaler(nn.Module):
    """Brings columns with heavy tails and gaps to mean 0 and deviation 1, through asinh."""

    numbers: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("numbers", torch.ones(4, width))

    def fit(self, rows: np.ndarray, columns: Sequence[ColumnRecord]) -> None:
        """Means are centred on their median. Counts, sums and ages keep their zero."""
        for at, (values, column) in enumerate(zip(rows.T, columns, strict=True)):
            seen, centred = values[np.isfinite(values)].astype(np.float64), column.centred
            centre = np.median(seen) if centred and len(seen) else 0.0
            sizes = np.abs(seen[seen != centre] - centre)
            # Amounts become their logarithm early. A mean stays nearly linear over its usual range.
            scale = np.quantile(sizes, 0.9 if centred else 0.1) if len(sizes) else 1.0
            tamed = np.arcsinh((seen - centre) / scale) if len(seen) else np.zeros(1)
            gain = 1 / tamed.std() if tamed.std() > 1e-6 else 0.0
            self.numbers[:, at] = torch.tensor([centre, scale, tamed.mean(), gain])

    def forward(self, rows: Tensor) -> Tensor:
        if not rows.numel():
            return rows
        numbers = self.numbers
        is_plain = rows.is_cpu and rows.dtype == numbers.dtype == torch.float32
        code = scaling if is_plain and not rows.requires_grad else reference
        return code.scale_columns(rows, numbers, MOST_DEVIATIONS)


class Readout(nn.Module):
    """Two hidden layers with norms. The messages' part starts at zero, so that the model begins as
    a function of history alone, and takes from the messages what helps."""

    def __init__(
        self, layout: HistoryLayout, width: int, out_channels: int, p: float, rates: bool = False
    ) -> None:
        super().__init__()
        self.rates = [Rates(columns if rates else ()) for columns in layout.columns]
        widths = list(map(len, layout.columns))
        self.scalers: Any = nn.ModuleList(map(Scaler, widths))
        self.weight = nn.ParameterList(
            torch.randn(k, width) * (3 * max(1, k)) ** -0.5 for k in widths
        )
        self.messages = nn.Linear(width, width)
        nn.init.zeros_(self.messages.weight)
        self.norms: Any = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.hidden, self.out, self.p = nn.Linear(width, width), nn.Linear(width, out_channels), p

    def forward(self, rows: Tensor, history: SeedHistory, key: int, hidden: bool) -> Tensor:
        by_type = zip(self.scalers, self.rates, history.by_type, listed(self.weight), strict=True)
        past = [(scale.forward(rates(part)), weight) for scale, rates, part, weight in by_type]
        filled, x = [pair for pair in past if pair[0].shape[0]], self.messages(rows)
        if len(filled) == 1 and not any(w.numel() for part, w in past if not part.shape[0]):
            x = torch.addmm(x, *filled[0])  # Seeds of the one type with history are in order.
        else:
            x = x + torch.cat([part @ weight for part, weight in past]).index_select(
                0, history.rows
            )
        p, (first, second) = self.p if self.training else 0.0, self.norms
        (x,) = activate(x, first, p, stream_key("readout", key, 0))
        (x,) = activate(self.hidden(x), second, p, stream_key("readout", key, 1))
        return x if hidden else self.out(x)
