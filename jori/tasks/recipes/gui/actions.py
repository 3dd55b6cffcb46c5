"""One vocabulary for the actions of every layout. Those written as Python calls are parsed, and never run."""

import ast
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import orjson

from jori.tasks.data.conversations.conversation import without_marks
from jori.tasks.data.coordinates.conventions import mark, unmarked
from jori.tasks.data.readers.jsonl import parse_json
from jori.tasks.data.readers.records import BadRow
from jori.tasks.data.text.normal import nfc
from jori.tasks.recipes.gui.questions import Call, Place, read_place

# Each action, its other spellings (in lower case, without underscores), and its positional parameters.
_VOCABULARY = {
    "click": ("leftclick tap", "x y clicks"),
    "double_click": ("", "x y"),
    "triple_click": ("", "x y"),
    "right_click": ("", "x y"),
    "middle_click": ("", "x y"),
    "long_press": ("", "x y duration"),
    "move": ("moveto mousemove hover", "x y duration"),
    "mouse_down": ("", "x y"),
    "mouse_up": ("", "x y"),
    "drag": ("dragto leftclickdrag", "x y duration"),
    "swipe": ("", "value amount"),
    "scroll": ("vscroll", "value x y"),
    "hscroll": ("", "value x y"),
    "select": ("selectoption", "x y value"),
    "write": ("type typewrite inputtext", "value interval"),
    "press": ("systembutton", "value presses"),
    "hotkey": ("key", ""),
    "key_down": ("", "value"),
    "key_up": ("", "value"),
    "open_app": ("open", "value"),
    "back": ("navigateback", ""),
    "home": ("navigatehome", ""),
    "wait": ("sleep", "value"),
    "answer": ("response", "value"),
    "call_user": ("", "value"),
    "terminate": ("", "value info"),
}
_NAMES = {
    spelling: name for name, (others, _) in _VOCABULARY.items() for spelling in (name.replace("_", ""), *others.split())
}
_PLACES = ("from_coord", "start_coordinate", "coordinate", "to_coord", "coordinate2")
_VALUES = {"value", "message", "text", "keys", "key", "app_name", "status", "answer", "seconds", "time", "direction"}
_OPTIONS = {"clicks", "button", "page", "pixels", "amount", "presses", "info"}
_TIMINGS = {"duration", "interval"}
_CLICKS = {("left", 1): "click", ("left", 2): "double_click", ("left", 3): "triple_click"}
_CLICKS |= {("right", 1): "right_click", ("middle", 1): "middle_click"}
_NEED_A_VALUE = ("write", "press", "hotkey", "key_down", "key_up", "open_app", "select")
_SCROLLS = ("scroll", "hscroll")
_DOMAINS = {"mobile": "mobile", "mobile_use": "mobile", "browser": "web"}
_ONLY_ON_PHONES = ("long_press", "open_app", "home")
MAX_CALLS = 100


def bad_action(why: str) -> BadRow:
    return BadRow("invalid_action", f"The action {why}.")


def make_call(module: str, spelling: str, positional: Sequence[Any], named: dict[str, Any]) -> Call:
    if not (name := _NAMES.get(spelling.replace("_", "").lower())):
        raise BadRow("unknown_action", "The action is not one that jori knows.")
    places, given = _bind(name, positional, {key: value for key, value in named.items() if value is not None})
    if name == "click":
        button, clicks = given.pop("button", "left"), given.pop("clicks", 1)
        name = next((click for way, click in _CLICKS.items() if way == (button, clicks)), "")
        if not name:
            raise bad_action("is a click with an unknown button or count")
    elif name == "press" and "button" in given:
        given["value"] = str(given.pop("button")).lower()
        if given["value"] in ("back", "home"):
            name = given.pop("value")
    elif name in _SCROLLS and "clicks" in given:
        given["value"] = given.pop("clicks")
    if given.get("button") == "left":
        del given["button"]
    if not given.keys() <= _VALUES | _OPTIONS | _TIMINGS:
        raise bad_action("has an argument that jori does not know")

    values = [value for key in sorted(given.keys() & _VALUES) for value in _listed(given[key])]
    if name in _NEED_A_VALUE and not values:
        raise bad_action("lacks its text or keys")
    if name == "hotkey" and len(values) == 1:
        name = "press"
    options = [f"{key}={_printed(given[key])}" for key in sorted(given.keys() & _OPTIONS)]
    domain = _DOMAINS.get(module) or ("mobile" if name in _ONLY_ON_PHONES else None)
    return Call(name, places, (*map(_printed, values), *options), domain)


def parse_tool_call(text: str) -> Call:
    match parse_json(text.encode()):
        case {"name": str(tool), "arguments": {"action": str(action), **rest}}:
            return make_call(tool, action, (), {str(key): value for key, value in rest.items()})
    raise bad_action("is not a tool call in JSON")


def call_of_object(action: Any) -> Call:
    """As AndroidControl and AndroidWorld write one: {"action_type": "click", "x": 540, "y": 209}."""
    match action:
        case {"action_type": "status"}:
            has_failed = action.get("goal_status") in ("infeasible", "impossible")
            return make_call("", "terminate", ["failure" if has_failed else "success"], {})
        case {"action_type": str(name), **rest}:
            return make_call("", name, (), {str(key): value for key, value in rest.items()})
    raise bad_action("is not an object with an `action_type`")


def _bind(name: str, positional: Sequence[Any], named: dict[str, Any]) -> tuple[tuple[Place, ...], dict[str, Any]]:
    """The places, and the other arguments by name."""
    places, others = [], []
    for value in positional:
        if isinstance(value, list) and value and not isinstance(value[0], str):
            places.append(read_place(value, 2, 4))
        else:
            others.append(value)
    parameters = [key for key in _VOCABULARY[name][1].split() if not (places and key in ("x", "y"))]
    if name in ("hotkey", "press") and others and all(isinstance(key, str) for key in others):
        parameters, others = ["value"], [others]
    elif name == "hotkey":
        parameters = ["value"]
    if len(others) > len(parameters) or named.keys() & parameters[: len(others)]:
        raise bad_action("has too many arguments")
    given = {key: value for key, value in zip(parameters, others, strict=False) if value is not None} | named
    places += [read_place(given.pop(key), 2) for key in _PLACES if key in given]
    if "x" in given or "y" in given:
        places.append(read_place([given.pop("x", None), given.pop("y", None)], 2))
    if len(places) > (2 if name in ("drag", "swipe") else 1):
        raise bad_action("has too many places")
    return tuple(places), given


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def as_plain_text(text: str) -> str:
    """Composed, and with nothing that could pass for a place or an image."""
    return nfc(without_marks(unmarked(text)) if "<" in text else text)


def _printed(value: Any) -> str:
    if isinstance(value, str):
        # An escape in the source may have made half of a surrogate pair.
        text = value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        return orjson.dumps(as_plain_text(text)).decode()
    if type(value) not in (int, float) or not abs(value) < 2**63:
        raise bad_action("has an argument that is neither text nor a number")
    return f"{value:.15g}"


def with_whole_drags(calls: Sequence[Call]) -> list[Call]:
    """A drag that gives only its end takes in the call that went to its start."""
    joined: list[Call] = []
    for call in calls:
        before = joined[-1] if joined else None
        if call.name == "drag" and len(call.places) == 1 and before and before.name in ("move", "click"):
            call = call._replace(places=joined.pop().places + call.places)
        joined.append(call)
    return joined


def aimed_at(calls: Sequence[Call]) -> tuple[Place, str | None]:
    """The one place that the instruction names, or why there is none."""
    places: set[Place] = set()
    for number, call in enumerate(calls, 1):
        if call.name == "drag" or len(call.places) > 1:
            return (), "several_points"
        # Where the pointer rests for a scroll is arbitrary, and no instruction describes it.
        rests = call.name == "move" and number < len(calls) and calls[number].name in _SCROLLS
        if not rests and call.name not in (*_SCROLLS, "swipe"):
            places.update(call.places)
    return (places.pop(), None) if len(places) == 1 else ((), "several_points" if places else "no_point")


def action_text(calls: Sequence[Call], convert: Callable[[Place], Place]) -> str:
    return "\n".join(
        [f"{call.name}({', '.join([*map(mark, map(convert, call.places)), *call.arguments])})" for call in calls]
    )


_MAX_CODE_CHARS = 10_000
_NUMBER = r"((?:0|[1-9][0-9]{0,4})(?:\.[0-9]+)?)"
# Nine samples in ten are this, which needs no syntax tree.
_PLAIN_CLICK = re.compile(rf"(?:pyautogui\.)?click\(x={_NUMBER}, ?y={_NUMBER}\)")
# Aguvis pastes a final answer between quotes, with its own apostrophes and line breaks.
_UNESCAPED_ANSWER = re.compile(r"answer\('((?:(?!'\)\n).)*)'\)", re.DOTALL)
_STRING_OR_MARK = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|<(point|box)>([^<]*+)</\1>""")


def parse_calls(code: str) -> list[Call]:
    code = code.strip()
    if click := _PLAIN_CLICK.fullmatch(code):
        return [Call("click", ((float(click[1]), float(click[2])),))]
    if len(code) > _MAX_CODE_CHARS:
        raise bad_action(f"is over {_MAX_CODE_CHARS:,} characters long")
    if code.startswith("```"):
        code = code.partition("\n")[2].removesuffix("```")
    if "</" in code:
        code = _STRING_OR_MARK.sub(lambda found: f"[{found[2]}]" if found[1] else found[0], code)
    try:
        statements = [statement for statement in _statements(code) if not isinstance(statement, ast.Import)]
    except BadRow:
        if not (answer := _UNESCAPED_ANSWER.fullmatch(code)):
            raise
        return [make_call("", "answer", [answer[1]], {})]
    if not 0 < len(statements) <= MAX_CALLS:
        raise bad_action(f"has no call, or over {MAX_CALLS}")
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
