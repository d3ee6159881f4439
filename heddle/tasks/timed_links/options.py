"""The keys of links that are ranked from candidates."""

from dataclasses import dataclass

from heddle.runtime.options import setting
from heddle.tasks.base import TaskOptions


@dataclass
class CandidateOptions(TaskOptions):
    num_candidates: int | None = setting(
        None,
        "Links with times: the targets to score for a query; null for 100, and 200 in a forecast.",
        least=1,
    )
    max_queries: int = setting(
        16_000, "Links with times: train on at most this many queries, mostly late ones.", least=8
    )
