"""Formulas as LaTeX, from MathML, MathJax, KaTeX, MathQuill and pictures of them."""

import re
import unicodedata
from collections.abc import Iterable
from urllib.parse import unquote, unquote_plus

from selectolax.lexbor import LexborHTMLParser, LexborNode

from jori.tasks.data.html.parsing import parse

_SOURCE_ATTRIBUTES = ("data-tex", "data-latex", "data-math", "data-formula", "alttext")
_DELIMITED = re.compile(r"\$\$(.*)\$\$|\\\[(.*)\\\]|\$(.*)\$|\\\((.*)\\\)")
_BRACKETED = re.compile(r"\\\((?:[^\\]|\\[^()])++\\\)|\\\[(?:[^\\]|\\[^][])++\\\]")
_HAS_MATH = re.compile(r"[\\^_=+<>(]|^[^\W\d]$")
_STYLE = re.compile(r"\{\\(?:display|text)style (.*)\}")
_DISPLAY = "[display=block], [display=true], [class*=display i]:not([class*=style]), [class*=math-block]"
_RENDERERS = re.compile(
    r"latex\.codecogs\.com/[\w.]+\?(?P<plain>.+)|(?:mimetex|mathtex)\.cgi\?(?P<cgi>.+)"
    r"|(?:latex\.php\?(?:.*&)?latex|/equation\?tex|/math\?(?:math|formula)|[?&]cht=tx&(?:.*&)?chl)=(?P<query>[^&]+)"
)
_PICTURE_NAMES = re.compile(r"(?<![a-z])(?:latex|tex|math|equation|formula)(?![a-z])", re.IGNORECASE)
_LOOKS_LIKE_TEX = re.compile(r"[\\^=]|_\{|^\S{1,3}$")
_COMMAND = re.compile(
    r"\\[a-zA-Z]{2,20}[{^]|\\(?:alpha|beta|theta|pi|sigma|sum|int|times|cdot|leq?|geq?|to)(?![a-zA-Z\\.])"
)
_GLYPH = re.compile(r"mjx-c([0-9A-F]{2,5})\b")
_ESCAPES = str.maketrans({mark: f"\\{mark}" for mark in "{}%#&$_"} | dict.fromkeys("\u2061\u2062\u2063\u200b", ""))
_ACCENTS = {"^": "hat", "ˆ": "hat", "¯": "overline", "‾": "overline", "―": "overline", "→": "vec", "\u20d7": "vec"}
_ACCENTS |= {"~": "tilde", "˜": "tilde", "˙": "dot", "¨": "ddot"}
_LAYOUTS = {
    "mfrac": "\\frac{{{0}}}{{{1}}}",
    "mroot": "\\sqrt[{1}]{{{0}}}",
    "msup": "{0}^{{{1}}}",
    "mover": "{0}^{{{1}}}",
    "msub": "{0}_{{{1}}}",
    "munder": "{0}_{{{1}}}",
    "msubsup": "{0}_{{{1}}}^{{{2}}}",
    "munderover": "{0}_{{{1}}}^{{{2}}}",
}
_COMPOUNDS = ("mrow", "msup", "mfrac")
_NO_LINE = re.compile(r"0[.0]*[a-z]*")  # as in a binomial coefficient
_MAX_DEPTH = 100  # below it, only the text is read


def reveal_scripts(page: LexborHTMLParser, scripts: Iterable[LexborNode]) -> None:
    """MathJax 2 keeps a formula's source in a script, after what it drew."""
    for script in scripts:
        while (before := _element_before(script)) and before.attrs.sget("class").lower().startswith(("mathjax", "mjx")):
            before.decompose(recursive=False)
        kind, formula = script.attrs.sget("type"), page.create_node("mjx-container")
        if kind.startswith("math/mml"):
            formula.attrs["data-mathml"] = script.text()
        else:
            formula.attrs["data-tex"] = script.text().replace("% <![CDATA[", "").replace("%]]>", "")
        if "display" in kind:
            formula.attrs["display"] = "block"
        script.replace_with(formula)


def normalize_delimiters(body: LexborNode) -> None:
    """Puts dollar signs around the formulas that a script would have drawn."""
    code = {node.mem_id for node in body.css("pre, code, pre > *, code > *, code > * > *, textarea")}
    for node in [node for node in body.traverse(include_text=True) if "\\" in (node.text_content or "")]:
        if node.parent and node.parent.mem_id not in code:
            node.replace_with(_BRACKETED.sub(_if_formula, node.text()))


def _if_formula(found: re.Match[str]) -> str:
    """Escaped brackets, as in a regular expression, stay as they are."""
    return _delimit(found[0], False) if _HAS_MATH.search(found[0][2:-2].strip()) else found[0]


def _element_before(node: LexborNode) -> LexborNode | None:
    before = node.prev
    if before and before.is_empty_text_node:
        before = before.prev
    return before if before and before.is_element_node else None


def formula_of(node: LexborNode) -> str | None:
    """None if the element only has the name of a formula."""
    if node.tag not in ("math", "mjx-container") and node.css_first("p, li, h1, h2, h3"):
        return None
    source = _source(node)
    return None if source is None else _delimit(source, node.css_first(_DISPLAY) is not None)


def _source(node: LexborNode) -> str | None:
    math = node.css_first("math, mjx-math, [data-mml-node=math]")
    for holder in (node, math) if math else (node,):
        if source := next(filter(None, map(holder.attrs.get, _SOURCE_ATTRIBUTES)), None):
            return source
    if written := node.css_first("annotation[encoding*=tex i], .mq-selectable"):
        return written.text()
    if not (mathml := node.css_first("math")) and (markup := node.attrs.get("data-mathml")):
        mathml = parse(markup.encode()).document.css_first("math")
    if math := mathml or math:
        return _latex(math, 0)
    if picture := node.css_first("img[alt]"):
        return picture.attrs.get("alt")
    text = " ".join(node.text().split())
    return text if _DELIMITED.fullmatch(text) or "\\" in text else None


def formula_in_picture(attributes: dict[str, str | None]) -> str | None:
    alt, source = attributes.get("alt") or "", attributes.get("src") or ""
    if found := _RENDERERS.search(source[:4096]):
        written = unquote_plus(found["query"]) if found["query"] else unquote(found["plain"] or found["cgi"])
        return _delimit(written.replace("&space;", " ").replace("&plus;", "+"), False)
    if alt and _LOOKS_LIKE_TEX.search(alt):
        names = attributes.get("class") or ""
        if _PICTURE_NAMES.search(names) or _DELIMITED.fullmatch(alt) or _COMMAND.search(alt):
            return _delimit(alt, "display" in names)
    return None


def _delimit(source: str, display: bool) -> str:
    # On one line, a comment would hide the rest of the formula.
    source = " ".join(re.sub(r"(?<!\\)%[^\n%]*\n", " ", source).split())
    if found := _DELIMITED.fullmatch(source):
        source, display = found[found.lastindex or 0], display or (found.lastindex or 0) < 3
    if found := _STYLE.fullmatch(source):
        source = found[1]
    mark = "$$" if display else "$"
    return f"{mark}{source.strip()}{mark}" if source.strip() else ""


def _latex(node: LexborNode, depth: int) -> str:
    """Presentation MathML, and the two copies of its structure that MathJax 3 draws with."""
    if node.is_text_node or depth > _MAX_DEPTH:
        return node.text().strip().translate(_ESCAPES)
    attributes = node.attributes if node.is_element_node else {}
    tag = attributes.get("data-mml-node") or (node.tag or "").removeprefix("mjx-")
    glyph = _GLYPH.match(f"mjx-c{attributes['data-c']}" if "data-c" in attributes else attributes.get("class") or "")
    if glyph and (code := int(glyph[1], 16)) >= 32 and not 0xD800 <= code <= 0xDFFF:
        return unicodedata.normalize("NFKC", chr(code)).translate(_ESCAPES)
    if tag in ("annotation", "annotation-xml", "mphantom", "defs", "surd"):
        return ""
    children = [child for child in node.iter(include_text=True, skip_empty=True) if not child.is_comment_node]
    if tag == "msubsup" and len(children) == 2 and len(scripts := list(children[1].iter())) == 3:
        children[1:] = scripts[2], scripts[0]  # MathJax draws the superscript first
    elif tag == "msubsup" and "data-mml-node" in attributes:
        children[1:] = children[:0:-1]
    parts = [_latex(child, depth + 1) for child in children if child.tag not in ("rect", "mjx-line", "mjx-spacer")]
    if tag == "frac":  # MathJax draws it within an mfrac
        tag = "mfrac"
    elif tag == "msqrt" and "data-mml-node" in attributes:
        parts = [part for part in parts if part != "√"]
    if tag == "mover" and len(parts) == 2 and parts[1] in _ACCENTS:
        return f"\\{_ACCENTS[parts[1]]}{{{parts[0]}}}"
    if tag == "mfrac" and len(parts) == 2 and _NO_LINE.fullmatch(attributes.get("linethickness") or ""):
        return f"{{{parts[0]} \\atop {parts[1]}}}"
    if (
        tag in ("msup", "msubsup")
        and parts
        and len(parts[0]) > 1
        and children[0].tag in _COMPOUNDS
        and parts[0][-1] not in ")]|"
    ):
        parts[0] = f"{{{parts[0]}}}"
    if tag in _LAYOUTS and len(parts) == (3 if "{2}" in _LAYOUTS[tag] else 2):
        return _LAYOUTS[tag].format(*parts)
    text = "".join(parts)
    match tag:
        case "msqrt":
            return f"\\sqrt{{{text}}}"
        case "menclose" if attributes.get("notation") == "top":
            return f"\\overline{{{text}}}"
        case "mtext" if text:
            return f"\\text{{{text}}}"
        case "mi" if len(text) > 1 and text.isalpha():
            return f"\\mathrm{{{text}}}"
        case "mfenced":
            left, right = (attributes.get(side, mark) or "" for side, mark in (("open", "("), ("close", ")")))
            return left.translate(_ESCAPES) + ",".join(parts) + right.translate(_ESCAPES)
        case "mspace":
            return "\\ "
        case "mmultiscripts" if parts:
            tags = [child.tag for child in children]
            split = tags.index("mprescripts") if "mprescripts" in tags else len(parts)
            before = _scripts(parts[split + 1 :])
            return ("{}" + before if before else "") + parts[0] + _scripts(parts[1:split])
        case "mtr" | "mlabeledtr":
            return " & ".join(parts)
        case "mtable":
            return "\\begin{matrix}" + " \\\\ ".join(parts) + "\\end{matrix}"
    return text


def _scripts(parts: list[str]) -> str:
    """Subscripts and superscripts by turns."""
    return "".join(f"{'_^'[place % 2]}{{{part}}}" for place, part in enumerate(parts) if part)
