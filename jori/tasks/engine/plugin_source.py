"""The part of a plugin's source that one step uses. It keys that step's cache, so other edits recompute nothing."""

import ast
import copy
import functools
import inspect
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePath
from types import ModuleType
from typing import Any

from jori.infra.hashing import fingerprint

_SCALARS = (str, bytes, int, float, type(None), PurePath)


def data_key(value: Any) -> str | None:
    """A hash of plain data, such as a word list that was read from a file. None for anything else."""
    try:
        return fingerprint(_canonical(value))
    except (TypeError, RecursionError):
        return None


def _canonical(value: Any) -> Any:
    if type(value) in (list, tuple):
        return list(map(_canonical, value))
    if type(value) in (set, frozenset):  # their order differs from one process to the next
        return sorted(map(str, map(_canonical, value)))
    if type(value) is dict:
        return [(_canonical(key), _canonical(item)) for key, item in value.items()]
    if isinstance(value, re.Pattern):
        return repr((value.pattern, value.flags))
    if isinstance(value, _SCALARS) and not type(value).__module__.startswith("jori_plugin"):
        return repr(value)
    raise TypeError


def names_set_by(statement: ast.AST) -> set[str]:
    """The top-level names that a statement binds, or whose objects it may change."""
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.alias):
        return {statement.asname or statement.name.partition(".")[0]}
    names = {name for child in ast.iter_child_nodes(statement) for name in names_set_by(child)}
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):  # as in WORDS.add(word)
        return names | {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
    if isinstance(getattr(statement, "ctx", None), ast.Store):
        return names | {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
    return names


@functools.cache
def _statements(module: ModuleType) -> list[tuple[ast.stmt, set[str]]]:
    body = ast.parse(inspect.getsource(module)).body
    return [(node, names_set_by(node)) for node in body if not ast.unparse(node).startswith("if __name__ ==")]


def source_of_name(module: ModuleType, name: str) -> list[str]:
    """The code behind a top-level name and behind every name that this uses. Plain data stands there by its value."""
    return _with_what_it_uses(module, [ast.Name(name)])


def source_of_members(classes: Sequence[type], *members: str) -> list[str]:
    """The same for these methods of a class and its bases, with the other members that they name."""
    found = []
    for defined in classes:
        module, name = sys.modules[defined.__module__], defined.__qualname__.partition(".")[0]
        definitions = [statement for statement, names in _statements(module) if name in names]
        for definition in definitions:
            is_class = isinstance(definition, ast.ClassDef)
            for node in definition.body if isinstance(definition, ast.ClassDef) else [definition]:
                found.append((module, node, names_set_by(node) if is_class else set(members)))
    wanted, size = set(members), -1
    while size != len(wanted):
        size, used = len(wanted), [(module, node) for module, node, names in found if names & wanted]
        wanted |= {part.attr for _, node in used for part in ast.walk(node) if isinstance(part, ast.Attribute)}
    return [text for module, node in used for text in _with_what_it_uses(module, [node])]


def _with_what_it_uses(module: ModuleType, roots: Iterable[ast.AST]) -> list[str]:
    namespace, pending = vars(module), list(roots)
    texts, seen = [], set[str]()
    while pending:
        node = pending.pop()
        texts.append(ast.unparse(node := _without_bounds(node)))
        for name in sorted({part.id for part in ast.walk(node) if isinstance(part, ast.Name)} - seen):
            seen.add(name)
            if name not in namespace or name.startswith("__"):
                continue
            if key := data_key(namespace[name]):
                texts.append(f"{name} = {key}")
            else:
                pending += _definitions(module, name)
                texts += _sibling_modules(module, namespace[name])
    return list(dict.fromkeys(texts))


def _definitions(module: ModuleType, name: str) -> Iterator[ast.AST]:
    for statement, names in _statements(module):
        if name in names and isinstance(statement, ast.Import | ast.ImportFrom):  # without the others that it imports
            narrowed = copy.copy(statement)
            narrowed.names = [alias for alias in statement.names if name in names_set_by(alias)]
            yield narrowed
        elif name in names:
            yield statement


def _without_bounds(node: ast.AST) -> ast.AST:
    """A signal's default bounds and its description change none of its values."""
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return node
    others = [call for call in node.decorator_list if not re.match(r"(jori\.)?signal\b", ast.unparse(call))]
    if len(others) < len(node.decorator_list):
        node = copy.copy(node)
        node.decorator_list, node.body = others, node.body[ast.get_docstring(node) is not None :]
    return node


def _sibling_modules(module: ModuleType, value: Any) -> list[str]:
    """Whatever comes from another module of the plugin's own package depends on all of those."""
    origin = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None) or ""
    package = module.__name__.partition(".")[0]
    if origin == module.__name__ or origin.partition(".")[0] != package:
        return []
    files = sorted(file for folder in sys.modules[package].__path__ for file in Path(folder).rglob("*.py"))
    return [fingerprint([file.read_bytes().hex() for file in files if str(file) != module.__file__])]
