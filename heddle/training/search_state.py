"""search.json: the state of a search, and what the summary says of it."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from heddle.engine import migrate
from heddle.reporting.compare import SEARCH_STATE
from heddle.runtime.errors import HeddleError
from heddle.runtime.files import atomic_write
from heddle.training.candidates import Candidate


@dataclass
class SearchState:
    """`settings`, `data` and `ranks` tell whether a command resumes this same search."""

    settings: dict[str, Any]
    data: dict[str, str]
    ranks: int
    metric: str
    trials: list[Candidate]  # The name under which search.json stores them.
    budget_minutes: float = 0.0
    seconds: float = 0.0
    winner: int | None = None
    readings: dict[str, Any] | None = None  # As `Resumer.readings`, for every candidate.

    @staticmethod
    def read(folder: Path) -> "SearchState | None":
        path = folder / SEARCH_STATE
        try:
            stored = migrate.search(json.loads(path.read_text("utf-8")))
            stored["trials"] = [Candidate(**keys) for keys in stored["trials"]]
            return SearchState(**stored)
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError) as error:
            raise HeddleError(f"{path} is damaged. Choose a new run_dir.") from error

    def write(self, folder: Path) -> None:
        with atomic_write(folder / SEARCH_STATE) as scratch:
            scratch.write_text(json.dumps(asdict(self)), encoding="utf-8")

    def summary(self) -> dict[str, Any]:
        """What summary.json and the report say of the search."""
        candidates = [
            {
                "settings": candidate.label,
                "status": "won" if number == self.winner else candidate.status,
                **{key: getattr(candidate, key) for key in ("note", "valid", "steps", "seconds")},
            }
            for number, candidate in enumerate(self.trials)
        ]
        spent = {"budget_minutes": self.budget_minutes, "seconds": self.seconds}
        return spent | {"metric": self.metric, "candidates": candidates}
