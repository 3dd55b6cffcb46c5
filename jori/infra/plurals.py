"""Counts in messages: "1 file" and "2,000 files"."""


def count_of(count: int, plural: str) -> str:
    """Takes the plural, since that is how stages name their units."""
    if count != 1:
        return f"{count:,} {plural}"
    return f"1 {plural[:-2] if plural.endswith(('sses', 'xes', 'ches')) else plural.removesuffix('s')}"


def agreeing(count: int, singular: str, plural: str) -> str:
    """The form of a verb or pronoun that goes with `count`."""
    return singular if count == 1 else plural
