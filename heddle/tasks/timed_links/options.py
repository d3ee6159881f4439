"""The keys of links that are ranked from candidates."""

from dataclasses import dataclass

from heddle.runtime.options import setting
from heddle.tasks.base import TaskOptions


@dataclass
class CandidateOptions(TaskOptions):
    num_candidates: int = setting(
        100, "Links with times: the targets that pair features propose for each query.", least=1
    )
    max_queries: int = setting(
        16_000, "Links with times: train on at most this many queries, mostly late ones.", least=8
    )
