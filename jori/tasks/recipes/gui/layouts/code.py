"""Actions written as Python calls. They are parsed, and never run."""

import ast
import re
import warnings
from typing import Any

from jori.tasks.recipes.gui.layouts.actions import MOST_CALLS, bad_action, make_call, with_whole_drags
from jori.tasks.recipes.gui.layouts.questions import Call

_MOST_CHARS = 10_000
_NUMBER = r"((?:0|[1-9][0-9]{0,4})(?:\.[0-9]+)?)"
# Nine samples in ten are this, which needs no syntax tree.
_PLAIN_CLICK = re.compile(rf"(?:pyautogui\.)?click\(x={_NUMBER}, ?y={_NUMBER}\)")
_STRING_OR_MARK = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|<(point|box)>([^<]*+)</\1>""")


def parse_calls(code: str) -> list[Call]:
    code = code.strip()
    if click := _PLAIN_CLICK.fullmatch(code):
        return [Call("click", ((float(click[1]), float(click[2])),))]
    if len(code) > _MOST_CHARS:
        raise bad_action(f"is over {_MOST_CHARS:,} characters long")
    if code.startswith("```"):
        code = code.partition("\n")[2].removesuffix("```")
    if "</" in code:
        code = _STRING_OR_MARK.sub(lambda found: f"[{found[2]}]" if found[1] else found[0], code)
    statements = [statement for statement in _statements(code) if not isinstance(statement, ast.Import)]
    if not 0 < len(statements) <= MOST_CALLS:
        raise bad_action(f"has no call, or over {MOST_CALLS}")
    return with_whole_drags([_call(statement) for statement in statements])


def _statements(code: str) -> list[ast.stmt]:
    try:
        with warnings.catch_warnings(action="ignore"):  # about escapes such as the \d of C:\data
            return ast.parse(code).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # the last two are the parser's limits on depth
        raise bad_action("cannot be parsed") from None


def _call(statement: ast.stmt) -> Call:
    match statement:
        case ast.Expr(ast.Call(ast.Name(name)) as call):
            module = ""
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(module), name)) as call):
            pass
        case _:
            raise bad_action("is not a list of calls")
    named = {keyword.arg or "**": _literal(keyword.value) for keyword in call.keywords}
    return make_call(module, name, [_literal(argument) for argument in call.args], named)


def _literal(node: ast.expr, may_be_list: bool = True) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int(number) | float(number))):
            return -number
        case ast.List(items) | ast.Tuple(items) if may_be_list:
            return [_literal(item, may_be_list=False) for item in items]
    raise bad_action("has an argument that is not a plain value")
