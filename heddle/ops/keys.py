"""Keys for the counter-based random streams of sampling, shuffling and dropout."""

import xxhash


def stream_key(*parts: int | str) -> int:
    """A 63-bit key that depends on every part, such as `("sample", seed, step, hop)`."""
    return xxhash.xxh3_64_intdigest("/".join(map(str, parts)).encode()) >> 1
