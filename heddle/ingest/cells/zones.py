"""Time zones: the letters or offset after a time of day, and the clocks of a named zone."""

import re
from datetime import datetime
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# Letters with one usual meaning, by their hours ahead of UTC.
_LETTERS = {
    -10: "HST", -9: "AKST", -8: "PST AKDT", -7: "MST PDT", -6: "MDT", -5: "EST CDT", -4: "EDT",
    -3.5: "NST", -3: "ADT BRT ART", -2.5: "NDT", 0: "Z UTC GMT WET", 1: "CET MEZ WEST WAT",
    2: "CEST MESZ EET SAST CAT", 3: "EEST MSK EAT IDT", 5: "PKT", 7: "ICT WIB",
    8: "HKT SGT PHT MYT AWST", 9: "JST KST", 9.5: "ACST", 10: "AEST", 10.5: "ACDT", 11: "AEDT",
    12: "NZST", 13: "NZDT",
}  # fmt: skip
_HOURS = {name: hours for hours, names in _LETTERS.items() for name in names.split()}
# Letters that several zones use, with the commonest first.
SHARED: dict[str, dict[str, float]] = {
    "BST": {"Europe/London": 1, "Asia/Dhaka": 6},
    "IST": {"Asia/Kolkata": 5.5, "Europe/Dublin": 1, "Asia/Jerusalem": 2},
    "CST": {"America/Chicago": -6, "Asia/Shanghai": 8},
    "AST": {"America/Halifax": -4, "Asia/Riyadh": 3},
}
# The year comes last where Java or the `date` command wrote the time.
_ZONED = (
    r"(?i)^(?P<start>.*?\d:\d\d(?:[:.,]\d+)*(?:\s*[ap]\.?m\.?)?)\s*"
    r"(?P<zone>(?:utc|gmt)? ?[+-]\d\d?(?::?\d\d)?(?: [a-z]{3,5}| \(.*\))?|\(?[a-z]{3,5}\)?|z"
    r"|[a-z]+/[\w/+-]+)(?P<year> \d{4})?$"
)


def has_letters(spellings: pa.Array) -> bool:
    """Whether a time of day is followed by a word other than UTC, which parsers get right."""
    worded = spellings.filter(pc.match_substring_regex(spellings, r":\d\d.*[A-Za-z]{3}"))
    return not pc.all(pc.ends_with(worded, "UTC"), min_count=0).as_py()


def split_zones(spellings: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Each spelling without its zone, and that zone or null."""
    start, zone, year = pc.extract_regex(spellings, _ZONED).flatten()
    bare = pc.binary_join_element_wise(start, year, pa.scalar("", start.type))
    return pc.coalesce(bare, spellings), zone


def meaning(mark: str, declared: str | None) -> float | str | None:
    """Seconds ahead of UTC, or the name of a zone. None if neither is certain."""
    if offset := re.search(r"^(?i:utc|gmt)? ?([+-])(\d\d??):?(\d\d)?\b", mark):
        return int(offset[1] + "1") * (3600 * int(offset[2]) + 60 * int(offset[3] or 0))
    if "/" in mark:
        return mark if is_zone(mark) else None
    letters = mark.strip("()").upper()
    for month in (1, 7) if declared else ():
        day = datetime(2024, month, 1, tzinfo=ZoneInfo(str(declared)))
        if day.tzname() == letters and (ahead := day.utcoffset()) is not None:
            return ahead.total_seconds()
    if letters in SHARED:
        hours = SHARED[letters].get(declared or "")
        return None if hours is None else 3600 * hours
    return 3600 * _HOURS[letters] if letters in _HOURS else declared


def is_zone(name: str) -> bool:
    try:
        ZoneInfo(name)
        to_utc(np.zeros(1), name)
    except (LookupError, ValueError, OSError):
        return False
    return True


def to_utc(local: np.ndarray, zone: str | None) -> np.ndarray:
    """From seconds on the zone's clocks. An hour that they repeat is taken as the later one, so
    that no row is seen before it happened."""
    if zone is None:
        return local
    stamps = _stamps(local, None)
    zoned = pc.assume_timezone(stamps, zone, ambiguous="latest", nonexistent="latest")
    return local + _difference(zoned, stamps)


def to_local(time: np.ndarray, zone: str | None) -> np.ndarray:
    if zone is None:
        return time
    stamps = _stamps(time, zone)
    return time + _difference(pc.local_timestamp(stamps), stamps)


def _stamps(time: np.ndarray, zone: str | None) -> pa.Array:
    seconds = np.floor(np.where(np.isfinite(time), time, 0)).astype(np.int64)
    return pa.array(seconds, pa.timestamp("s", zone))


def _difference(a: pa.Array, b: pa.Array) -> np.ndarray:
    return a.cast(pa.int64()).to_numpy() - b.cast(pa.int64()).to_numpy()
