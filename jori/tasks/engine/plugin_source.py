"""The part of a plugin's source that one step uses. It keys that step's cache, so other edits recompute nothing."""

import ast
import copy
import functools
import inspect
import re
import site
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path, PurePath
from types import FunctionType, ModuleType
from typing import Any, get_args

import numpy as np
import xxhash
from pydantic import BaseModel

from jori.infra.hashing import fingerprint

_SCALARS = (str, bytes, int, float, type(None), PurePath)
_DEFINITION = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_IMPORT = ast.Import | ast.ImportFrom
_REFLECTION = {"globals", "eval", "exec", "__subclasses__"}  # code that has these may use anything in its file
_IMPORT_LINE = re.compile(rb"^[ \t]*(?:from +(\w+)[\w.]* +import\b|import +([\w., ]+))", re.MULTILINE)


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


def _data_within(value: Any, module_name: str, seen: set[int]) -> list[Any]:
    """Hashes of the data in containers and arrays, and in the module's own classes, objects and functions."""
    if key := data_key(value):
        return [key]
    if id(value) in seen:
        return []
    seen.add(id(value))
    parts: Iterable[Any]
    if isinstance(value, np.ndarray):
        parts = [value.tolist() if value.dtype.hasobject else xxhash.xxh3_128_hexdigest(value.tobytes()), value.shape]
    elif isinstance(value, dict):
        parts = [*value, *value.values()]
    elif isinstance(value, list | tuple | set | frozenset | deque):
        parts = value
    elif isinstance(value, functools.partial):
        parts = value.args, value.keywords
    elif getattr(value if isinstance(value, type | FunctionType) else type(value), "__module__", "") != module_name:
        return []
    elif isinstance(value, FunctionType):
        parts = value.__defaults__, value.__kwdefaults__, *inspect.getclosurevars(value).nonlocals.values()
    else:
        names = [*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ())]
        parts = [getattr(value, name, None) for name in names if not name.startswith(("__", "jori_"))]
    keys = [key for part in parts for key in _data_within(part, module_name, seen)]
    return sorted(keys) if isinstance(value, set | frozenset) else keys


@functools.cache  # as it was before any sample, since a step may fill a top-level dict as it goes
def _data_of(owner: Any, name: str) -> list[str]:
    """Of a module's or a class's attribute."""
    module_name = owner.__name__ if isinstance(owner, ModuleType) else owner.__module__
    keys = _data_within(vars(owner)[name], module_name, set())
    return [f"{name} = {fingerprint(keys)}"] if keys else []


def _names_in(node: ast.AST) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def _names_set_by(statement: ast.AST) -> set[str]:
    """The names that a statement binds, or whose objects it may change."""
    if isinstance(statement, _DEFINITION):
        return {statement.name}
    if isinstance(statement, ast.alias):
        return {statement.asname or statement.name.partition(".")[0]}
    names = {name for child in ast.iter_child_nodes(statement) for name in _names_set_by(child)}
    is_call = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)  # as in WORDS.add(word)
    return names | _names_in(statement) if is_call or _is_target(statement) else names


def _is_target(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Store)


def _globals_set_by(definition: ast.AST) -> set[str]:
    """The top-level names that a function, or a class's methods, may bind or change when called."""
    names = set()
    for node in ast.walk(definition):
        if isinstance(node, ast.Global):
            names.update(node.names)
        elif isinstance(node, ast.Attribute | ast.Subscript) and _is_target(node):
            names |= _names_in(node.value)
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            names |= _names_in(getattr(node.value.func, "value", ast.Pass()))
    return names


@functools.cache
def statements_of(source: str) -> list[tuple[ast.stmt, set[str]]]:
    """Each top-level statement with the names that it may change, itself or by the functions that it calls."""
    body = ast.parse(source).body
    definitions = {node.name: node for node in body if isinstance(node, _DEFINITION)}
    imported = {name for node in body if isinstance(node, _IMPORT) for name in _names_set_by(node)}
    statements = []
    for node in body:
        runs: list[ast.AST] = [node]
        changed: set[str] = set()
        if isinstance(node, _DEFINITION):
            runs = [*node.decorator_list, *getattr(node, "bases", ())]
            changed = {  # as in @CHECKS.register
                name
                for decorator in node.decorator_list
                for name in _names_in(getattr(getattr(decorator, "func", decorator), "value", ast.Pass()))
            }
        called = set[str]()
        while runs:
            for name in (_names_in(runs.pop()) & definitions.keys()) - called:
                called.add(name)
                runs.append(definitions[name])
                changed |= _globals_set_by(definitions[name])
        is_main = ast.unparse(getattr(node, "test", ast.Pass())).startswith("__name__ ==")
        statements.append((node, set() if is_main else _names_set_by(node) | changed - imported))
    return statements


def _statements(module: ModuleType) -> list[tuple[ast.stmt, set[str]]]:
    file = vars(module).get("__jori_plugin__")
    return statements_of(file.source if file else inspect.getsource(module))


def source_of_name(module: ModuleType, name: str) -> list[str]:
    """The code behind a top-level name and behind every name that this uses. Plain data stands there by its value."""
    return _with_what_it_uses(module, [ast.Name(name)])


def settings_classes(settings: Any) -> Iterator[type[BaseModel]]:
    """The classes that a plugin wrote for these settings and for their sections."""
    pending, seen = [settings], {BaseModel}
    while pending:
        found = pending.pop()
        pending += get_args(found)
        if isinstance(found, type) and issubclass(found, BaseModel) and found not in seen:
            seen.add(found)
            if not found.__module__.startswith("jori."):
                pending += [*found.__bases__, *(field.annotation for field in found.model_fields.values())]
                yield found


def source_of_members(classes: Sequence[type], *members: str) -> list[str]:
    """The same for these methods of a recipe and its bases, with the other members that they name."""
    found: list[tuple[type, ast.AST, set[str]]] = []
    for defined in classes:
        name = defined.__qualname__.partition(".")[0]
        for statement, names in _statements(sys.modules[defined.__module__]):
            if name in names and isinstance(statement, ast.ClassDef):
                found += [(defined, node, _names_set_by(node)) for node in statement.body]
            elif name in names:
                found.append((defined, statement, set(members)))
    own_names = {name for *_, names in found for name in names} - {"Settings"}
    for settings in settings_classes(getattr(classes[0], "Settings", None) if classes else None):
        nodes: list[ast.stmt] = [node for node, _ in _statements(sys.modules[settings.__module__])]
        for name in settings.__qualname__.split("."):
            nodes = [
                part for node in nodes if isinstance(node, ast.ClassDef) and node.name == name for part in node.body
            ]
        found += [(settings, node, _names_set_by(node) - settings.model_fields.keys()) for node in nodes]

    wanted, size = set(members), -1
    while size != len(wanted):
        size, used = len(wanted), [(defined, node, names) for defined, node, names in found if names & wanted]
        wanted |= {part.attr for _, node, _ in used for part in ast.walk(node) if isinstance(part, ast.Attribute)}
        if any("getattr(self," in ast.unparse(node) for _, node, _ in used):
            wanted |= own_names
    texts = []
    for defined, node, names in used:
        texts += _with_what_it_uses(sys.modules[defined.__module__], [node])
        texts += [text for name in sorted(names & vars(defined).keys()) for text in _data_of(defined, name)]
    return texts


def _with_what_it_uses(module: ModuleType, roots: Iterable[ast.AST]) -> list[str]:
    namespace, pending = vars(module), list(roots)
    whole_file = [statement for statement, names in _statements(module) if names]
    texts, seen, imports = [], set[str](), set[str]()
    while pending:
        node = _without_bounds(pending.pop())
        texts.append(ast.unparse(node))
        imports |= _packages_imported_by(node, module)
        names = _names_in(node)
        is_traceable = not _REFLECTION & (names | {getattr(part, "attr", "") for part in ast.walk(node)})
        for name in sorted(names - seen):
            seen.add(name)
            if name not in namespace or name.startswith("__"):
                continue
            texts += _data_of(module, name)
            if not _was_plain_data(module, name):
                pending += (definitions := list(_definitions(module, name)))
                is_traceable &= bool(definitions)
        if not is_traceable:
            pending, whole_file = pending + whole_file, []
    return list(dict.fromkeys(texts)) + _own_modules(module, imports)


@functools.cache
def _was_plain_data(module: ModuleType, name: str) -> bool:
    return bool(data_key(vars(module)[name]))


def _definitions(module: ModuleType, name: str) -> Iterator[ast.AST]:
    for statement, names in _statements(module):
        if name in names and isinstance(statement, _IMPORT):  # without the others that it imports
            narrowed = copy.copy(statement)
            narrowed.names = [alias for alias in statement.names if name in _names_set_by(alias)]
            yield narrowed
        elif name in names:
            yield statement


def _without_bounds(node: ast.AST) -> ast.AST:
    """A signal's default bounds and its description change none of its values."""
    if not isinstance(node, _DEFINITION):
        return node
    others = [call for call in node.decorator_list if not re.match(r"(jori\.)?signal\b", ast.unparse(call))]
    if len(others) < len(node.decorator_list):
        node = copy.copy(node)
        node.decorator_list, node.body = others, node.body[ast.get_docstring(node) is not None :]
    return node


def _packages_imported_by(node: ast.AST, module: ModuleType) -> set[str]:
    names = []
    for part in ast.walk(node):
        if isinstance(part, ast.Import):
            names += [alias.name for alias in part.names]
        elif isinstance(part, ast.ImportFrom):
            names.append(module.__name__ if part.level else str(part.module))
    return {name.partition(".")[0] for name in names}


def _own_modules(module: ModuleType, packages: set[str]) -> list[str]:
    """Hashes of the user's code among these packages and those that they import.

    That is the plugin's own package, and any that is not where pip installs libraries. Each counts as a whole.
    """
    libraries = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    pending, seen, hashes = set(packages), {"jori", "__main__", *sys.stdlib_module_names}, []
    while pending := pending - seen:
        seen.add(package := pending.pop())
        if not (spec := package.isidentifier() and not package.startswith("jori_plugin_") and find_spec(package)):
            continue
        for place in map(Path, spec.submodule_search_locations or [spec.origin or ""]):
            if package != module.__name__.partition(".")[0] and any(map(place.is_relative_to, libraries)):
                continue
            for file in place.rglob("*.py") if spec.submodule_search_locations else [place] * place.is_file():
                if str(file) != module.__file__:
                    hashes.append(xxhash.xxh3_128_hexdigest(content := file.read_bytes()))
                    listed = b",".join(b"".join(found) for found in _IMPORT_LINE.findall(content)).decode()
                    pending.update(re.findall(r"(?:^|,) *(\w+)", listed))
    return sorted(hashes)
