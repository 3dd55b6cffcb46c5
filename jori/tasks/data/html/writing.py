"""Elements as plain text and images in reading order.

Code is fenced, a formula is LaTeX between dollar signs, and a table row is one line with ` | ` between its cells.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from selectolax.lexbor import LexborNode

from jori.tasks.data.html import scanning as s
from jori.tasks.data.html.formulas import formula_in_picture, formula_of
from jori.tasks.data.html.images import Image, image_of, is_decoration
from jori.tasks.data.html.tree import Tree

_PARAGRAPHS = {"p", "h1", "h2", "h3", "h4", "h5", "h6", "pre", "blockquote", "table", "figure", "hr", "ul", "ol", "dl"}
_NOT_PLAIN = s.BLOCK | s.IMAGE | s.STYLED | s.FORMULA | s.NOSCRIPT
_NOT_PROSE = _NOT_PLAIN | s.CODE | s.ITEM | s.TABLE_PART
_CONTROLS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ufffe\uffff]")
_ZERO_WIDTH = re.compile("[\u200b\u2060\ufeff\xad]")
_BLANKS = " \u200c\u200d\u200e\u200f\u2800\u3164"  # they mean something only beside other characters
_SEPARATORS = "・· "  # all that may be left of a byline
_ORDINALS = {"st", "nd", "rd", "th", "er", "re", "ère", "ème", "º", "ª"}
_RAISED = {"e": "ᵉ", "o": "º", "a": "ª"}  # an ordinal's ending, or an exponent
_SIGNED = re.compile(r"[-+−–]?\d+")
_SIGNS = {"®", "™", "©", "TM", "°", "*", "**", "†", "‡"}
_SCRIPT_CHARS = 24  # a longer <sup> is small print
_CELL_CHARS = 1000  # a table with a longer cell lays out a page
_MAX_SEARCHES = 8
_MAX_COLUMNS = 64  # that spans may fill


def write(tree: Tree, dropped: np.ndarray, frames: np.ndarray, icons: bool) -> list[str | Image]:
    """A frame holds something to write, but its own text is left out."""
    writer = _Writer(tree, dropped, frames, icons)
    # Each element is a generator of its children, since pages nest deeper than Python's calls may.
    stack = [writer.element(0)]
    while stack:
        if (child := next(stack[-1], None)) is None:
            stack.pop()
        else:
            stack.append(writer.element(child))
    return writer.text.finish()


def _clean(text: str) -> str:
    text = text.strip()
    if "  " in text or not text.isprintable():  # the only printable white space is the plain one
        text = " ".join(text.split())
        if not text.isprintable():
            text = " ".join(_CONTROLS.sub(" ", _ZERO_WIDTH.sub("", text)).split())
    return text if text.strip(_BLANKS) else ""


class _Text:
    """Holds line breaks back until text follows them, so that no block starts or ends with any."""

    def __init__(self) -> None:
        self.blocks: list[str | Image] = []
        self.lines: list[str] = []
        self.pieces: list[str] = []  # of the line being written
        self.breaks, self.marker = 0, ""

    def take_line(self) -> str:
        line = "".join(self.pieces)
        self.pieces.clear()
        return "" if line.isspace() else _clean(line)

    def add_line(self, line: str) -> None:
        self.lines += ("\n" * self.breaks if self.lines else "", self.marker, line)
        self.breaks, self.marker = 0, ""

    def end_line(self, breaks: int) -> None:
        if self.pieces and (line := self.take_line()).strip(_SEPARATORS):
            self.add_line(line)
        if breaks > self.breaks:
            self.breaks = breaks

    def add_image(self, image: Image, replaces: bool = False) -> None:
        self.finish()
        last = self.blocks[-1] if self.blocks else None
        if isinstance(last, Image) and (replaces or last.source == image.source):
            self.blocks[-1] = Image(image.source, image.alt or last.alt)
        else:
            self.blocks.append(image)

    def finish(self) -> list[str | Image]:
        self.end_line(0)
        if self.lines:
            self.blocks.append("".join(self.lines))
            self.lines = []
        return self.blocks


@dataclass
class _Table:
    cells: list[str] = field(default_factory=list)
    images: list[tuple[Image, bool]] = field(default_factory=list)  # they follow their row
    rows_left: dict[int, int] = field(default_factory=dict)  # by column, under a cell with a rowspan


class _Writer:
    def __init__(self, tree: Tree, dropped: np.ndarray, frames: np.ndarray, icons: bool) -> None:
        self.tree, self.nodes, self.text, self.icons = tree, tree.nodes, _Text(), icons
        special = tree.has(_NOT_PLAIN) | dropped
        self.plain: list[bool] = (tree.total(special) == special).tolist()
        self.dropped: list[bool] = dropped.tolist()
        self.frames: list[bool] = frames.tolist()
        self.end: list[int] = tree.end.tolist()
        self.flags: list[int] = tree.flags.tolist()
        self.counts: list[int | None] = []  # for each open list: its last number, or None if it has bullets
        self.table: _Table | None = None
        self.searched: list[int] = []  # the ends of the open elements that were searched for a formula
        self.in_cell, self.last_image = False, -1

    def element(self, index: int) -> Iterator[int]:
        node, flags = self.nodes[index], self.flags[index]
        if self.frames[index]:
            return self._frame(index)
        if flags & s.FORMULA and not flags & s.IMAGE and (formula := self._formula_of(index)) is not None:
            self._formula(formula)
        elif flags & s.IMAGE:
            self._image(index)
        elif flags & s.BLOCK:
            return self._block(index)
        elif (tag := node.tag) == "br":
            self._break(0)
            self.text.breaks = min(self.text.breaks + (not self.in_cell), 2)
        elif tag in ("sup", "sub") or (tag == "span" and flags & s.STYLED):
            return self._script(index, "_" if flags & s.LOWERED else "^")
        elif flags & s.NOSCRIPT or (tag == "button" and not self._is_in_sentence(index)):
            self._pictures_only(index, tag == "noscript")
        else:
            return self._children(index)
        return iter(())

    def _frame(self, index: int) -> Iterator[int]:
        child = index + 1
        while child < self.end[index]:
            if not self.dropped[child]:
                yield child
                self._break(2)
            child = self.end[child]

    def _children(self, index: int) -> Iterator[int]:
        pieces, nodes, flags, plain = self.text.pieces, self.nodes, self.flags, self.plain
        if plain[index]:
            pieces.append(nodes[index].text())
            return
        child = index + 1
        for node in nodes[index].iter(include_text=True):
            if not node.is_element_node:
                pieces.append(node.text_content or "")
                continue
            if self.dropped[child]:
                if flags[child] & s.BLOCK and not flags[child] & s.HIDDEN:
                    self._break(1)
                    if flags[child] & s.CELL and self.table:  # the cells after it stay in their columns
                        self._end_cell(self.table, node)
            elif plain[child] and not flags[child] & _NOT_PLAIN:
                pieces.append(node.text())
            elif plain[child] and flags[child] & _NOT_PROSE == s.BLOCK and not self.in_cell:  # the commonest case
                breaks = 2 if node.tag in _PARAGRAPHS and not self.counts else 1
                self.text.end_line(breaks)
                pieces.append(node.text())
                self.text.end_line(breaks)
            else:
                yield child
            child = self.end[child]

    def _break(self, breaks: int) -> None:
        if self.in_cell:
            self.text.pieces.append(" ")
        else:
            self.text.end_line(breaks)

    def _is_in_sentence(self, index: int) -> bool:
        flags = self.flags[self.tree.parent[index]]
        return bool(flags & s.PARAGRAPH and self.flags[index] & s.CONTROL and self.plain[index] and self.text.pieces)

    def _block(self, index: int) -> Iterator[int]:
        node, text, counts = self.nodes[index], self.text, self.counts
        tag = node.tag
        breaks = 2 if tag in _PARAGRAPHS and not counts else 1
        self._break(breaks)
        if self.in_cell:
            yield from self._children(index)
        elif self.flags[index] & s.CODE:
            self._code(index)
        elif tag in ("ul", "ol"):
            counts.append(None if tag == "ul" else _number(node, "start", 10**9) - 1)
            yield from self._children(index)
            counts.pop()
        elif tag == "li":
            text.marker = _next_marker(counts)
            yield from self._children(index)
            text.end_line(1)
            text.marker = ""
        elif tag == "table":
            outer, self.table = self.table, _Table() if self._holds_data(index) else None
            yield from self._children(index)
            self.table = outer
        elif tag == "tr" and self.table:
            yield from self._children(index)
            self._end_row(self.table)
        elif tag in ("td", "th") and self.table:
            self.in_cell = True
            yield from self._children(index)
            self.in_cell = False
            self._end_cell(self.table, node)
        elif not (tag == "td" and self._is_beside_code(index) and self._is_line_numbers(index)):
            yield from self._children(index)
        self._break(breaks)

    def _holds_data(self, table: int) -> bool:
        for index in range(table + 1, self.end[table]):
            if self.flags[index] & s.TABLE or self.flags[index] & (s.CODE | s.BLOCK) == s.CODE | s.BLOCK:
                return False
        inside = slice(table, self.end[table])
        cells = np.flatnonzero(self.tree.flags[inside] & s.CELL)
        if len(cells) == len(set(self.tree.parent[inside][cells].tolist())):  # one column
            return False
        return bool(np.add.reduceat(self.tree.text[inside], cells).max() <= _CELL_CHARS)

    def _end_cell(self, table: _Table, node: LexborNode) -> None:
        while table.rows_left.get(len(table.cells)):
            table.cells.append("")
        first = len(table.cells)
        table.cells.append(self.text.take_line().replace("|", "\\|"))
        if first < _MAX_COLUMNS and len(node.attrs) > 1:  # one is its number
            table.cells += [""] * (_number(node, "colspan", _MAX_COLUMNS - first) - 1)
            if (rows := _number(node, "rowspan", 10**6)) > 1:
                table.rows_left |= dict.fromkeys(range(first, len(table.cells)), rows)

    def _end_row(self, table: _Table) -> None:
        if any(table.cells):
            line = " ".join(" | ".join(table.cells).split())
            # A table may only centre a formula.
            self.text.add_line(line.strip("| ") if sum(map(bool, table.cells)) == 1 and "$$" in line else line)
        for image, replaces in table.images:
            self.text.add_image(image, replaces)
        table.cells, table.images = [], []
        table.rows_left = {column: rows - 1 for column, rows in table.rows_left.items() if rows > 1}

    def _code(self, index: int) -> None:
        if code := _CONTROLS.sub(" ", _ZERO_WIDTH.sub("", self._code_text(index))).replace("\xa0", " ").rstrip():
            fence = "`" * max(3, 1 + max(map(len, re.findall("`+", code)), default=0))
            self.text.marker = ""
            self.text.end_line(2)
            self.text.add_line(f"{fence}\n{code.lstrip(chr(10))}\n{fence}")
            self.text.end_line(2)
        for inner in range(index, self.end[index]):
            if self.flags[inner] & s.IMAGE and not self.dropped[inner]:
                self._image(inner)

    def _code_text(self, index: int) -> str:
        if self.plain[index]:
            return self.nodes[index].text()
        pieces = ["\n"]
        not_code = s.CONTROL | (s.ANCHOR if self.flags[index] & s.TABLE else 0)  # a copy button, a highlighter's credit
        stack, child = [(index, self.nodes[index].iter(include_text=True))], index + 1
        while stack:
            node = next(stack[-1][1], None)
            if node is None:
                # Highlighters end a line with an element as often as with a newline.
                if self.flags[stack.pop()[0]] & s.BLOCK and not pieces[-1].endswith("\n"):
                    pieces.append("\n")
            elif not node.is_element_node:
                is_between_cells = self.flags[stack[-1][0]] & (s.TABLE_PART | s.CELL) == s.TABLE_PART
                if (text := node.text_content) and not is_between_cells:
                    pieces.append(text)
            elif self.dropped[child] or self.flags[child] & not_code or self._is_line_numbers(child):
                child = self.end[child]
            else:
                if node.tag == "br":
                    pieces.append("\n")
                stack.append((child, node.iter(include_text=True)))
                child += 1
        return "".join(pieces)

    def _is_beside_code(self, cell: int) -> bool:
        return any(flags & s.CODE for flags in self.flags[self.end[cell] : self.end[cell] + 3])

    def _is_line_numbers(self, index: int) -> bool:
        is_first_cell = self.flags[index] & s.CELL and self.tree.parent[index] == index - 1
        if not is_first_cell or self.end[index] == self.end[index - 1] or self.end[index] - index > 10_000:
            return False
        return "".join(self.nodes[index].text().split()).isdecimal()

    def _script(self, index: int, mark: str) -> Iterator[int]:
        pieces = self.text.pieces
        start, lines = len(pieces), len(self.text.lines)
        yield from self._children(index)
        if len(pieces) - start > _SCRIPT_CHARS or len(self.text.lines) != lines:
            return
        written = "".join(pieces[start:])
        script, before = _clean(written), "".join(pieces[max(start - 4, 0) : start])[-1:]
        if not script or len(script) > _SCRIPT_CHARS or script in _SIGNS or script[0] == "[":
            return
        if mark == "^" and (script in _ORDINALS or script in _RAISED) and before.isdecimal():
            pieces[start:] = [written.replace(script, _RAISED.get(script, script))]
            return
        parent = int(self.tree.parent[index])
        holds_link = self.end[index] > index + 1 and self.flags[index + 1] & s.ANCHOR
        is_link = self.flags[parent] & s.ANCHOR and self.end[parent] - parent == 2 and self._text_of(parent) == script
        if mark == "^" and (holds_link or is_link):
            pieces[start:] = [f"[{script}]"]  # a footnote
        elif before.strip() or _SIGNED.fullmatch(script):
            following = self.nodes[index].next
            after = (following.text_content or "")[:1] if following else ""
            runs_on = after.isdecimal() or ((script + after).isalpha() and "a" <= after <= "z")
            is_clear = len(script) == 1 and not runs_on
            pieces[start:] = [mark + (script if is_clear else f"{{{script}}}"), " " * written[-1].isspace()]

    def _text_of(self, index: int) -> str:
        return _clean(self.nodes[index].text())

    def _formula_of(self, index: int) -> str | None:
        self.searched = [end for end in self.searched if end > index]
        if len(self.searched) == _MAX_SEARCHES:
            return None
        self.searched.append(self.end[index])
        return formula_of(self.nodes[index])

    def _formula(self, formula: str) -> None:
        alone = formula.startswith("$$")
        if alone:
            self._break(1 if self.counts else 2)
        self.text.pieces.append(formula)
        if alone:
            self._break(1 if self.counts else 2)

    def _pictures_only(self, index: int, is_noscript: bool) -> None:
        """A button that zooms holds its picture, and a <noscript> the picture that the image before it stands for."""
        parent = self.tree.parent
        replaces = is_noscript and self.last_image > parent[parent[index]] and self.last_image >= index - 4
        for inner in range(index + 1, self.end[index]):
            if self.flags[inner] & s.IMAGE and not self.dropped[inner]:
                self._image(inner, bool(replaces))
                replaces, self.last_image = False, -1

    def _image(self, index: int, replaces: bool = False) -> None:
        node = self.nodes[index]
        attributes = node.attributes
        if formula := formula_in_picture(attributes):
            self._formula(formula)
        elif self.flags[index] & s.ICON and _is_emoji(alt := attributes.get("alt") or "a"):
            self.text.pieces.append(alt)
        elif image := image_of(node, attributes):
            if not self.icons and is_decoration(image, attributes, bool(self.flags[index] & s.ICON)):
                return
            self.last_image = index
            if self.in_cell and self.table:
                self.table.images.append((image, replaces))
            else:
                self.text.add_image(image, replaces)


def _is_emoji(text: str) -> bool:
    return len(text) <= 8 and all(character > "\u2000" and not character.isalnum() for character in text)


def _number(node: LexborNode, name: str, most: int) -> int:
    written = node.attrs.sget(name).strip()
    return min(int(written[:10]), most) if written.isdecimal() else 1


def _next_marker(counts: list[int | None]) -> str:
    indent = "  " * min(len(counts) - 1, 16)
    if not counts or counts[-1] is None:
        return f"{indent}- "
    counts[-1] += 1
    return f"{indent}{counts[-1]}. "
