"""A model's Markdown as HTML that cannot run, load or link to anything."""

from markdown_it import MarkdownIt
from markupsafe import Markup

# Raw HTML, links and images stay text.
_INERT = MarkdownIt("js-default", {"html": False, "breaks": True}).disable(["link", "image", "autolink", "reference"])
_MOST_CHARS = 40_000  # a short text can spell a table of very many empty cells


def rendered(markdown: str) -> Markup | None:
    html = _INERT.render(markdown)
    return Markup(html) if len(html) <= _MOST_CHARS else None
