"""Markdown and MDX. A post is turned into HTML, since it may hold some, and is then written as a page is.

pulldown-cmark parses it. Its own HTML would not do: that escapes the paths of images, and passes on every tag.
"""

import re
from collections.abc import Iterable
from html import escape
from typing import Any

import pyromark

from jori.tasks.data.readers.front_matter import split_front_matter
from jori.tasks.data.readers.html import Image, blocks_of, parse_html
from jori.tasks.data.readers.records import decoded

# Strikethrough is left off, since it would also take the single tildes that Korean writes for ranges and tone.
_OPTIONS = pyromark.Options.ENABLE_TABLES | pyromark.Options.ENABLE_MATH | pyromark.Options.ENABLE_FOOTNOTES
_PARSER = pyromark.Markdown(options=_OPTIONS)
# Jekyll's ways to write a path from the site's root, or to another post.
_SITE_PATH = re.compile(
    r"""(\]\(|src=["'])(?:\{\{ *site\.(?:base)?url *\}\}|\{% *(?:post_url|link) [^%\n]{1,300}%\}"""
    r"""|\{\{ *["']([^"'\n]{1,2000})["'] *\| *\w+_url *\}\})+"""
)
_HIGHLIGHT = re.compile(r"^([ \t]*)\{%-? *(?:end)?highlight\b[^%\n]*%\}[ \t]*$", re.MULTILINE)
_STRUCK = re.compile(r"~~(?!(?<=\d~~)\d)(?=\S)([^~\n]+)(?<=\S)~~")  # 1~~3 is a range
_ATTRIBUTE_LIST = re.compile(r"\{: ?(?:[.#][a-zA-Z]|[\w-]+ ?=|toc\b)[^{}<\n]{0,300}\}")  # kramdown's {: .center}
_TAG = re.compile(r"<(/?)([a-zA-Z][\w-]*)")
# Any other tag, if it is not closed, is a mention such as List<String> or <script>, which a browser would lose.
_PASSED_ON = frozenset(
    """a abbr b big blockquote br caption center cite code col colgroup dd del details dfn div dl dt em figcaption
    figure font h1 h2 h3 h4 h5 h6 hr i img input ins kbd label li mark ol p picture pre q s samp section small source
    span strike strong sub summary sup table tbody td tfoot th thead tr tt u ul var wbr""".split()  # noqa: SIM905
)
_ELEMENTS = {"Paragraph": "p", "Heading": "h2", "BlockQuote": "blockquote", "CodeBlock": "pre", "Item": "li"}
_ELEMENTS |= {"Table": "table", "TableHead": "tr", "TableRow": "tr", "TableCell": "td"}
_OPENING, _CLOSING = ({name: f"<{slash}{tag}>" for name, tag in _ELEMENTS.items()} for slash in ("", "/"))
_EMPTY = {"SoftBreak": "\n", "HardBreak": "<br>", "Rule": "<hr>"}
# Lines that each hold whole elements, with something other than HTML after them.
_WHOLE_LINES = re.compile(
    r"(?:(?: *<(?:br|hr|img)\b[^<>\n]*>)++ *\n| *<(\w++)[^\n]*</\1>(?: *<br ?/?>)* *\n)++(?=[^<\s])", re.IGNORECASE
)
_MAX_DEPTH = 16  # of blocks that are parsed again


def read_markdown(content: bytes, mdx: bool) -> tuple[list[str | Image], dict[str, Any]]:
    text = decoded(content, "post")
    metadata, text = split_front_matter(text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text)
    if "{{" in text or "{%" in text:
        text = _HIGHLIGHT.sub(r"\1```", _SITE_PATH.sub(r"\1\2", text))
    html = _ATTRIBUTE_LIST.sub("", _STRUCK.sub(r"\1", _as_html(text, mdx)))
    return blocks_of(parse_html(f"<body>{html}")), metadata


def _verbatim(text: str) -> str:
    """Also hides it from the patterns that are applied to the HTML."""
    return escape(text, False).replace("~~", "~&#126;").replace("{:", "{&#58;")


def _as_html(text: str, mdx: bool, depth: int = 0) -> str:
    pieces: list[str] = []
    unclosed: dict[str, list[int]] = {}  # the places of the doubtful tags in this block
    paragraph, label = 0, ""
    products: list[bool] = []  # for each open emphasis, whether it is that of 2*3*4
    details: Any
    events: Any = iter(_PARSER.events(text))
    for event in events:
        if type(event) is str:
            pieces.append(_EMPTY[event])
            continue
        ((kind, value),) = event.items()
        if kind == "Text":
            pieces.append(escape(value, False))
        elif kind == "Start":
            name, details = (value, None) if type(value) is str else next(iter(value.items()))
            if name == "Image":
                pieces.append(f'<img src="{escape(details["dest_url"])}" alt="{escape(_text_in(events))}">')
            elif name == "CodeBlock" and mdx and details == "Indented" and depth < _MAX_DEPTH:
                pieces.append(_as_html(_text_in(events), mdx, depth + 1))  # MDX indents what is in a component
            elif name == "HtmlBlock":
                # To CommonMark, all up to the next blank line is HTML. To Jekyll, the HTML ends with its element.
                whole = _WHOLE_LINES.match(block := _text_in(events))
                if whole and depth < _MAX_DEPTH:
                    block = whole[0] + _as_html(block[whole.end() :], mdx, depth + 1)
                pieces.append(block)
            elif name == "CodeBlock":
                pieces.append(f"<pre>\n{_verbatim(_text_in(events))}</pre>")
            elif name == "List":
                pieces.append("<ul>" if details is None else f'<ol start="{details}">')
            elif name in _OPENING:
                paragraph = len(pieces)
                pieces.append(_OPENING[name] + label)
                label = ""
            elif name == "FootnoteDefinition":
                label = f"[{escape(details)}] "
            elif name == "Emphasis":
                products.append(bool(pieces) and pieces[-1][-1:].isdecimal())
                pieces.append("*" * products[-1])
        elif kind == "End":
            name, details = (value, None) if type(value) is str else next(iter(value.items()))
            if name == "List":
                pieces.append("</ol>" if details else "</ul>")
            elif name == "Emphasis":
                pieces.append("*" * products.pop())
            elif name in _CLOSING:
                for place in (place for places in unclosed.values() for place in places) if unclosed else ():
                    pieces[place] = escape(pieces[place])
                unclosed.clear()
                opening = "".join(pieces[paragraph + 1 : paragraph + 2]) if mdx and name == "Paragraph" else ""
                if opening.startswith(("import ", "export ")):
                    del pieces[paragraph + 1 :]
                pieces.append(_CLOSING[name])
        elif kind == "InlineHtml":
            if (tag := _TAG.match(value)) and (name := tag[2].lower()) not in _PASSED_ON:
                if not tag[1] and not value.endswith("/>"):
                    unclosed.setdefault(name, []).append(len(pieces))
                elif tag[1] and unclosed.get(name):
                    unclosed[name].pop()
            pieces.append(value)
        elif kind == "FootnoteReference":
            pieces.append(f"[{escape(value)}]")
        elif kind == "Code":
            pieces.append(f"<code>{_verbatim(value)}</code>")
        else:
            mark = "$$" if kind == "DisplayMath" else "$"
            pieces.append(mark + _verbatim(value) + mark)
    return "".join(pieces)


def _text_in(events: Iterable[Any]) -> str:
    """Takes the events up to the end of the element that has just started."""
    pieces, depth = [], 1
    for event in events:
        ((kind, value),) = (("Text", " "),) if type(event) is str else event.items()
        if kind not in ("Start", "End"):
            pieces.append(value)
        elif not (depth := depth + (1 if kind == "Start" else -1)):
            break
    return "".join(pieces)
