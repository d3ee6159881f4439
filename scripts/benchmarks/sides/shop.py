"""A made-up shop for everything.py: `python shop.py FOLDER CUSTOMERS SEED`.

The sales have the columns of online-retail, so that the peers' programs read them too. FOLDER gets
twelve months, and FOLDER/newer thirteen.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

SALES_EACH, KINDS, DAYS, START = 20, 6, 395, pd.Timestamp("2024-01-01")


def shop(count: int, rng: np.random.Generator) -> dict[str, pd.DataFrame]:
    """Each customer has a pace and a favourite kind of product, and leaves one day."""
    taste, shelf = rng.integers(KINDS, size=count), count // 25
    kind = np.arange(KINDS * shelf) % KINDS
    price = rng.lognormal(2, 1, len(kind)).round(2)
    words = rng.integers(40, size=(len(kind), 5)) + 10 * kind[:, None]
    pace, joins = rng.lognormal(0, 1, count), rng.uniform(-100, DAYS - 60, count).clip(0)
    leaves = (joins + rng.exponential(300, count)).clip(max=DAYS)
    weight = pace * (leaves - joins)
    buyer = rng.choice(count, SALES_EACH * count, p=weight / weight.sum())
    day = rng.uniform(joins[buyer], leaves[buyer])
    liked = np.where(rng.random(len(day)) < 0.6, taste[buyer], rng.integers(KINDS, size=len(day)))
    item = (shelf * rng.random(len(day)) ** 3).astype(int) * KINDS + liked
    codes = np.char.add("p", np.arange(len(kind)).astype(str))
    segment = np.char.add("s", taste.astype(str))
    customers = {"CustomerID": range(count), "age": rng.integers(18, 80, count), "segment": segment}
    products = {"StockCode": codes, "title": [" ".join(f"word{n}" for n in row) for row in words]}
    sales = {
        "CustomerID": buyer,
        "StockCode": codes[item],
        "InvoiceDate": (START + pd.to_timedelta(day, "D")).floor("s"),
        "Quantity": rng.geometric(0.3, len(day)),
        "UnitPrice": price[item],
        "returned": (rng.random(len(day)) < np.where(liked == taste[buyer], 0.05, 0.3)).astype(int),
    }
    return {
        "customers": pd.DataFrame(customers),
        "products": pd.DataFrame(products),
        "sales": pd.DataFrame(sales).sort_values("InvoiceDate"),
    }


def main(folder: Path, count: int, seed: int) -> None:
    (folder / "newer").mkdir(parents=True)
    for name, rows in shop(count, np.random.default_rng(seed)).items():
        rows.to_csv(folder / "newer" / f"{name}.csv", index=False)
        earlier = rows[rows.InvoiceDate < "2025"] if name == "sales" else rows
        earlier.to_csv(folder / f"{name}.csv", index=False)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
