"""The prose of a post: its text without the code, formulas and tables that its markup marked.

The readers of Markdown and HTML write those as fenced blocks, as LaTeX, and as rows with ` | ` between their cells.
"""

import re

_FENCE = re.compile(r"\n(`{3,})(?=\n)")
_FORMULA = re.compile(
    r"\$\$(?:[^$]++|\$(?!\$)){1,20}+\$\$"
    r"|\$(?=\S)[^$\n]++(?<=\S)\$(?!\d)"  # pandoc's rule, which leaves "$5 or $6"
    r"|\\\((?:[^\\\n]++|\\[^()\n])++\\\)|\\\[(?:[^\\]++|\\[^][]|\\\\\[)++\\\]"
)
_TABLE = re.compile(r"(?:\n(?=\| |[^\n|]*+(?:(?<=\\)\|[^\n|]*+)*+(?<= )\|)[^\n]*+){2,}+")
_EMPTY_ITEM = re.compile(r"\n *+(?:-|\d{1,9}\.) *+(?=\n)")
_BLANK_LINES = re.compile(r"\n\s*\n")
_FEWEST_CHARS, _LEAST_SHARE = 200, 0.05


def prose_of(text: str) -> str:
    """Where next to nothing is left, the code or the tables are the post, and so all of it is given back."""
    prose = padded = f"\n{text}\n"
    if "```" in prose:
        prose = _without_code(prose)
    if "$" in prose or "\\" in prose:
        prose = _FORMULA.sub("", prose)
    if "|" in prose:
        prose = _TABLE.sub("", prose)
    if len(prose) == len(padded):
        return text
    prose = _BLANK_LINES.sub("\n\n", _EMPTY_ITEM.sub("", prose)).strip()
    return prose if len(prose) >= max(_FEWEST_CHARS, _LEAST_SHARE * len(text)) else text


def _without_code(text: str) -> str:
    pieces, start, opening = [], 0, None
    for fence in _FENCE.finditer(text):
        if opening is None:
            opening = fence
        elif fence[1] == opening[1]:
            pieces.append(text[start : opening.start()])
            start, opening = fence.end(), None
    return "".join([*pieces, text[start:]])
