"""What the names of tables and columns suggest. evidence.py weighs it against the values."""

import re


def _set(text: str) -> frozenset[str]:
    return frozenset(text.split())


IDS = _set("id ids key uuid guid fk pk")
CODES = _set("code no nr num number  ref isbn")  # An id only if it has many values.
PEOPLE = _set(
    """user customer client member person people account employee staff driver player student
    teacher patient doctor author actor director artist subscriber visitor guest rider agent"""
)
THINGS = _set(
    """item product movie film book song track album game shop store merchant vendor supplier brand
    company business team club school course page paper article venue hotel restaurant device
    machine sensor card phone category genre tag topic group city country region station airport
    department project drug gene protein disease ad app vehicle car"""
)
PLACES = _set("city country region")
BRANCHES = _set("store shop branch company tenant site school clinic")  # May number their own.
USERS = _set("user customer client member person author")  # Words for one another.
ITEMS = _set("item product movie film book article")
ENTITIES = PEOPLE | THINGS  # What lasts, as against what happens.
# Names for the ends of an edge, which do not say what is at that end.
TARGETS = _set("target dst dest destination to end tail object v b right")
ENDS = TARGETS | _set("source src origin from start head subject u i j a left node vertex entity")
ROLES = _set(
    """buyer seller sender receiver recipient owner creator reviewer follower followee followed
    friend caller callee payer payee assignee reporter host manager supervisor boss mentor referrer
    by winner loser rep"""
)
OWN_KIND = _set("parent reply previous prev next original duplicate")  # Another row of the table.
SUPERIORS = _set("manager supervisor boss mentor referrer referred reports invited")
RELATIONS = _set("relation rel relationship predicate")
LABELS = _set("label labels target targets class y churned churn fraud outcome")
TRUTHS = _set("truth true valid correct")
LABEL_TABLES = _set("label labels target targets truth")
TIMES = _set("date time timestamp datetime ts at on created day month")
STEPS = _set("time timestamp ts t step timestep day week month period year")
STARTS = _set("signup signed joined join registered registration hired  hire since founded")
BIRTHS = _set("dob birth born birthday birthdate")
MONTHS = _set(
    """january february march april may june july august september october november december
    jan feb mar apr jun jul aug sep sept oct nov dec q1 q2 q3 q4"""
)
DATED = TIMES | STARTS | BIRTHS
# What is written into a row some time after the row was made.
LATER = _set(
    """updated update modified last latest current final closed ended finished completed shipped
    delivered delivery resolved cancelled canceled refunded returned deleted approved churned"""
)
DEADLINES = _set("due deadline limit expires expiry expiration estimated expected required planned")
KINDS = _set("type status state kind channel method mode level class reason")  # Codes, not things.
RUNNING = _set("total lifetime ltv count num n balance avg average active")
OUTCOMES = _set("score goals points winner result")
TALLIES = _set("score votes upvotes downvotes views likes reputation karma followers downloads")
_ENDS_IN_ID = _set("paid unpaid valid invalid grid void bid mid liquid solid fluid acid hybrid")


_PRODUCT_IDS = re.compile(r"(.* )?(sku|asin|stock ?code)")


def words(name: str) -> list[str]:
    """`customer`, `id` for CustomerID, customer_id and customerid."""
    spaced = re.sub(
        r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})|(?<=[A-Za-z]{2})(?=\d+$)", " ", name
    )
    found = re.findall(r"[^\W_]+", spaced.lower()) or [name]
    if len(found) > 1 and found[-1] in ("list", "seq"):
        found.pop()
    glued = re.fullmatch(r"(.+)(id|mask)|(.{4,})(key|date|time)", found[-1])
    if glued and found[-1] not in IDS | TIMES | RUNNING | _ENDS_IN_ID:
        found[-1:] = filter(None, glued.groups())
    return ["product", "id"] if _PRODUCT_IDS.fullmatch(" ".join(found)) else found


def singular(word: str) -> str:
    if word in ("people", "series", "news", "species"):
        return "person" if word == "people" else word
    for pattern, replacement in (
        (r"(movie|cookie|cache|house|course)s$", r"\1"),
        (r"(?<=\w\w)ies$", "y"),
        (r"(ss|us|x|ch|sh)es$", r"\1"),
        (r"(?<=\w[^sui])s$", ""),
    ):
        if re.search(pattern, word):
            return re.sub(pattern, replacement, word)
    return word


def type_name(table: str) -> str:
    """`order_item` for OrderItems, sales.order_items and tbl_order_items."""
    start, _, last = plain_name(table).rpartition("_")
    return f"{start}_{singular(last)}".lstrip("_")


def plain_name(table: str) -> str:
    parts = words(table.rpartition(".")[2] or table)
    filler = ("tbl", "dim", "fact", "data", "dataset", "table", "metadata", "info", "list", "raw")
    return "_".join([part for part in parts if part not in filler] or parts)


def abbreviates(short: str, full: str) -> bool:
    """As `cust` does customer, and `dept` department."""
    return len(short) < len(full) and bool(re.match(".*".join(map(re.escape, short[:8])), full))
