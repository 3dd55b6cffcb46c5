"""Finds the ID, card and account numbers that a page shows.

One finding costs a whole document, and pages are full of tables of figures. So a number that masking would take on
its shape alone must here also be written, or labelled, as one of its kind.
"""

import re
from collections.abc import Collection

from jori.tasks.data.pii.mask import find_spans
from jori.tasks.data.text.normal import nfc
from jori.tasks.engine.rules import Verdict

_CELL_ENDS = re.compile(r"\s*(?:</?t[dhr]\b[^<>]{0,100}>\s*)+")
_MARKUP = re.compile(r"[*_`\\]|</?[a-z]{1,6}\b[^<>]{0,100}>")
# Forms give each digit a box, which becomes a table cell or a space.
_BOXED_DIGITS = re.compile(r"(?<![\d.,])\d(?:[ |]{1,3}[\d-](?![\d.,])){9,}")
_LABELS = {
    "resident": re.compile(r"주민|외국인|resident", re.IGNORECASE),
    "card": re.compile(r"카드번호|card(?:number|no|#)", re.IGNORECASE),
    "account": re.compile(r"계좌|입금|송금|account(?:number|no|#)", re.IGNORECASE),
}
_LABELS["foreigner"] = _LABELS["resident"]
_BESIDE_BYTES, _ABOVE_BYTES = 90, 1500  # a label stands beside its number, or heads its column


def shown_numbers(text: str, kinds: Collection[str], where: str) -> Verdict | None:
    plain = _MARKUP.sub(lambda markup: " " * (len(markup[0]) > 1), _CELL_ENDS.sub(" | ", nfc(text)))
    content = _BOXED_DIGITS.sub(_unboxed, plain).encode()
    for start, end, kind in find_spans(content) if kinds else ():
        if kind in kinds and _is_meant(
            kind, content[start:end].decode(), content[max(start - _ABOVE_BYTES, 0) : start]
        ):
            return Verdict(stage="pii", reason=kind, detail=f"{where} shows a number of the kind '{kind}'.")
    return None


def _unboxed(boxes: re.Match[str]) -> str:
    joined = re.sub("[ |]", "", boxes[0])
    beside = _squeezed(boxes.string[max(boxes.start() - 30, 0) : boxes.start()].encode())
    return joined if re.fullmatch(r"\d{6}-\d{7}", joined) or re.search(r"번호\W*$", beside) else boxes[0]


def _squeezed(content: bytes) -> str:
    """Forms space out their labels."""
    return "".join(content.decode(errors="ignore").split())


def _is_meant(kind: str, number: str, before: bytes) -> bool:
    digits, label = re.sub(r"\D", "", number), _LABELS.get(kind)
    if len(set(digits)) == 1:  # a form's example
        return False
    if label is None:
        return True
    labelled = bool(label.search(_squeezed(before[-_BESIDE_BYTES:] if kind == "card" else before)))
    if kind in ("resident", "foreigner") and not labelled and "법인등록번호" in _squeezed(before):
        return False
    return labelled or bool(re.search(r"[^\w\s]", number))
