"""Markdown and MDX, with front matter."""

import html
import json
import math
import re
import tomllib
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from lxml.html.defs import tags
from markdown_it import MarkdownIt
from markdown_it.token import Token
from ruamel.yaml import YAML, AliasEvent, SafeConstructor, ScalarNode, YAMLError

from jori.infra.lenient_json import exact_integer
from jori.tasks.data.readers.html import Image, blocks_of, parse_html
from jori.tasks.data.readers.records import decoded

_FRONT_MATTER = re.compile(r"\s*(---|\+\+\+)[ \t]*\n(.*?)^(?:\1|\.\.\.)[ \t]*$", re.DOTALL | re.MULTILINE)
_FIELD = re.compile(r"\s*[\w-]+ *[:=]")
# Jekyll's ways to write a path from the site's root, in an image.
_SITE_PATH = re.compile(
    r"""(\]\(|src=["'])(?:(?:\{\{ *site\.(?:base)?url *\}\})+|\{\{ *["']([^"'\n]+)["'] *\| *\w+_url *\}\})"""
)
_OPENING_TAG = re.compile(r"<([a-zA-Z][\w-]*)")
_SWALLOWING = {"script", "style", "title", "textarea", "iframe", "select", "button", "template", "head", "svg", "video"}


def read_markdown(content: bytes, mdx: bool) -> tuple[list[str | Image], dict[str, Any]]:
    text = decoded(content, "post").replace("\r\n", "\n").replace("\r", "\n")
    metadata, text = _split_front_matter(text)
    parser = _parser(mdx)
    tokens = parser.parse(_SITE_PATH.sub(r"\1\2", text))
    for token in tokens:
        if mdx and token.type == "inline" and token.level == 1 and token.content.startswith(("import ", "export ")):
            token.children = []
    return blocks_of(parse_html(f"<body>{parser.renderer.render(tokens, parser.options, {})}")), metadata


def _split_front_matter(text: str) -> tuple[dict[str, Any], str]:
    if not (found := _FRONT_MATTER.match(text)):
        return {}, text
    try:
        fields = tomllib.loads(found[2], parse_float=_number) if found[1] == "+++" else _load_yaml(found[2])
        fields = json.loads(json.dumps(fields, default=str, skipkeys=True), parse_int=exact_integer)
        json.dumps(fields, ensure_ascii=False).encode()  # YAML's escapes can spell half a character
    except (YAMLError, ValueError, TypeError, RecursionError):
        fields = found[2]
    if isinstance(fields, dict | None):
        return fields or {}, text[found.end() :]
    # Fields that do not parse are still not prose. Anything else stood between two rules.
    return ({"front_matter": found[2].strip()}, text[found.end() :]) if _FIELD.match(found[2]) else ({}, text)


def _load_yaml(text: str) -> Any:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _AsWritten
    yaml.allow_duplicate_keys = True
    # A few aliases can stand for gigabytes.
    if "*" in text and any(isinstance(event, AliasEvent) for event in YAML(typ="safe", pure=True).parse(text)):
        return text
    return yaml.load(text)


def _number(written: str) -> int | float | str:
    """01234 and 1.10 are a postcode and a version, which would change as numbers."""
    for kind in (int, float):
        with suppress(ValueError, OverflowError):
            if str(number := kind(written)) == written and math.isfinite(number):
                return number
    return written


class _AsWritten(SafeConstructor):
    def number(self, node: ScalarNode) -> int | float | str:
        return _number(self.construct_scalar(node))


for _tag in ("int", "float", "timestamp"):
    _AsWritten.add_constructor(f"tag:yaml.org,2002:{_tag}", _AsWritten.number)


class _Parser(MarkdownIt):
    """References are data here: none is escaped or refused."""

    def normalizeLink(self, url: str) -> str:
        return url

    def validateLink(self, url: str) -> bool:
        return True


@cache
def _parser(mdx: bool) -> MarkdownIt:
    parser = _Parser("commonmark", {"maxNesting": 100}).enable(["table", "strikethrough"])
    parser.add_render_rule("html_inline", _inline_html)
    return parser.disable("code") if mdx else parser  # MDX indents what is inside a component


def _inline_html(renderer: Any, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
    """`List<String>` and a mention of <script> are prose, which a browser would lose."""
    tag = tokens[index].content
    opening = _OPENING_TAG.match(tag)
    if not opening or tag.endswith("/>") or ((name := opening[1].lower()) in tags and name not in _SWALLOWING):
        return tag
    closed = any(token.content.lower() == f"</{name}>" for token in tokens[index : index + 200])
    return tag if closed else html.escape(tag)
