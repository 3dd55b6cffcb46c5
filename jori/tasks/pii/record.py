"""Masks a record as a whole, in one scan: a value found in its text or in any field goes from all of them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from jori.schemas.steps import PiiTokens
from jori.tasks.pii.mask import mask, mask_together
from jori.tasks.pii.names import Name
from jori.tasks.pii.references import Known, mask_reference
from jori.tasks.pii.values import replaced
from jori.tasks.text.normal import nfc

EXCERPT_CHARS = 300
_WINDOW_CHARS = 1000
DEFAULT_TOKENS = PiiTokens().model_dump()
# Whatever could be a value, once the rest of the record has given it away.
_SUSPECT = re.compile(
    r"[@＠]|\d([\W_]{0,3}\d){5}|\d\.\d+\.\d+\.\d|[동층호길로리읍면가산하],?\s?\d|[공영일이삼사오육칠팔구]{3}"
    r"|\d[A-Za-z]\d{4}|&#?\w+;|%[0-9A-Fa-f]{2}|\\[uxnrt]"
)


def mask_record(texts: Sequence[str], fields: Any, tokens: Mapping[str, str]) -> tuple[list[bytes], Any]:
    """`texts` are the NFC stretches of text between images. `fields` is any nest of what is carried beside them."""
    # One line break stands for an image, so that a label reaches the number after it.
    cores = [text.strip() for text in texts]
    pieces = [(b"\n", core.encode()) for core in cores]
    references: list[str] = []

    def collect(label: str | None, text: str) -> None:
        if label is None:
            references.append(text)
        else:
            pieces.append((f"\n\n{label}".encode(), nfc(text).encode()))

    plain = replaced(fields, Name(), collect)
    masked, found = mask_together(pieces, tokens)
    known = Known.of(found)
    masked_references = [mask_reference(reference, tokens, known) for reference in references]
    if found or masked_references != references:
        pairs = zip(pieces[len(texts) :], masked[len(texts) :], strict=True)
        new_values = (None if after == before else after.decode() for (_, before), after in pairs)
        new_references = iter(masked_references)
        plain = replaced(fields, Name(), lambda label, _: next(new_references if label is None else new_values))
    return list(map(_with_margins, texts, cores, masked)), plain


def _with_margins(text: str, core: str, masked: bytes) -> bytes:
    if len(core) == len(text):
        return masked
    start = len(text) - len(text.lstrip())
    return text[:start].encode() + masked + text[start + len(core) :].encode()


def excerpt(texts: Sequence[str], fields: Any, tokens: Mapping[str, str]) -> str:
    """Masks before it cuts, since half a number is no longer recognised."""
    head = "\n\n".join(text[:_WINDOW_CHARS] for text in texts)[:_WINDOW_CHARS]
    # If nothing up here could be a value, the rest of the record cannot matter.
    if _SUSPECT.search(head, 0, 2 * EXCERPT_CHARS) or mask(head.encode(), tokens)[1]:
        head = b"\n\n".join(mask_record(texts, fields, tokens)[0]).decode()
    return head if len(head) <= EXCERPT_CHARS else head[:EXCERPT_CHARS] + "…"


def default_excerpt(texts: Sequence[str]) -> str:
    """For the flows that mask nothing else, and so have no tokens of their own."""
    return excerpt(texts, None, DEFAULT_TOKENS)
