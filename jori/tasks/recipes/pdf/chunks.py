"""A document's pages in even chunks, and how pages are put to a model."""

import itertools
from collections.abc import Sequence

from jori.tasks.recipes.pdf.records import Document, Page

_EXCERPT_CHARS = 6000


def even_chunks(numbers: Sequence[int], most: int) -> list[list[int]]:
    """As few as `most` allows, the longer ones first: 7 pages give 4+3, and 9 give 3+3+3."""
    count = -(-len(numbers) // most)
    size, longer = divmod(len(numbers), count or 1)
    bounds = [index * size + min(index, longer) for index in range(count + 1)]
    return [list(numbers[start:end]) for start, end in itertools.pairwise(bounds)]


def chunks_of(document: Document, most: int) -> list[list[int]]:
    """Blank pages, and pages without Markdown, are in none."""
    return even_chunks([page.number for page in document.written_pages], most)


def page_id(document: str, number: int) -> str:
    return f"{document}#page={number}"


def chunk_id(document: Document, pages: Sequence[int]) -> str:
    return f"{document.id}#pages={pages[0]}-{pages[-1]}"


def tagged(pages: Sequence[Page]) -> str:
    return "\n\n".join(f'<page number="{page.number}">\n{page.markdown}\n</page>' for page in pages)


def excerpt(pages: Sequence[Page]) -> str:
    """What the educational value is judged by, by the writer and by a scorer alike."""
    return "\n\n".join((page.markdown or "")[: _EXCERPT_CHARS // len(pages)] for page in pages)
