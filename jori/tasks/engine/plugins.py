"""Loads the files, modules and installed packages that `plugins` names, and takes the files to the workers."""

import __future__

import ast
import importlib
import inspect
import linecache
import pickle
import re
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, chdir, contextmanager, nullcontext
from functools import partial
from importlib.machinery import PathFinder
from importlib.metadata import entry_points
from importlib.util import decode_source, find_spec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from jori.infra import storage
from jori.infra.errors import UserError
from jori.infra.hashing import fingerprint
from jori.schemas.recipe import RecipeSettings
from jori.tasks.engine.plugin_source import data_key, settings_classes, source_of_name, statements_of
from jori.tasks.engine.samples import SignalSpec

if TYPE_CHECKING:
    from jori.tasks.engine.recipe import Recipe
    from jori.tasks.engine.run import Run

ENTRY_POINT_GROUP = "jori"
MODULE_PREFIX = "jori_plugin_"
MAX_PLUGIN_BYTES = 16 << 20
_FLOW_NAME = re.compile(r"[a-z][a-z0-9_-]{0,63}")

# By flow name, those of the plugins that this process has loaded. Of two with one name, the last loaded counts.
recipes: dict[str, type["Recipe"]] = {}


class Signal(NamedTuple):
    name: str
    function: Any
    module: ModuleType

    @property
    def spec(self) -> SignalSpec:
        return self.function.jori_signal

    @property
    def source(self) -> list[str]:
        """From the module that defines it, if this one only imports it."""
        origin, name = sys.modules.get(self.function.__module__), getattr(self.function, "__name__", "")
        if origin and getattr(origin, name, None) is self.function:
            return source_of_name(origin, name)
        return source_of_name(self.module, self.name)


class PluginFile(NamedTuple):
    """All that a worker needs to run a plugin's file without seeing it."""

    module_name: str
    path: str
    source: str
    working_directory: str
    data: bytes  # its top-level plain data, pickled, as it was once the file had run


def load_plugins(names: Sequence[str]) -> list[ModuleType]:
    """Also makes their recipes known by name."""
    modules = list(dict.fromkeys(map(_load, names)))
    for module in modules:
        recipes.update(defined := recipes_in(module))
        if not defined and not _signals_in(module):
            raise UserError(
                f"The plugin {module.__file__ or module.__name__} defines no signal and no recipe. Put @jori.signal "
                "above a function, or give a jori.Recipe a `name`."
            )
    return modules


def installed_recipes() -> dict[str, type["Recipe"]]:
    return {name: recipe for module in _installed() for name, recipe in recipes_in(module).items()}


def _installed() -> list[ModuleType]:
    return [_load(entry.name) for entry in entry_points(group=ENTRY_POINT_GROUP)]


def signals_of(plugins: Sequence[str], bounds: Mapping[str, Any]) -> list[Signal]:
    """Those of the named plugins, and those of installed packages that have been given bounds."""
    signals: dict[str, Signal] = {}
    for module in load_plugins(plugins):
        for found in _signals_in(module):
            if signals.setdefault(found.name, found).function is not found.function:
                raise UserError(f"Two plugins define a signal named {found.name}.")
    if unknown := bounds.keys() - signals.keys():
        installed = _installed()
        signals |= {found.name: found for module in installed for found in _signals_in(module) if found.name in unknown}
    if unknown := bounds.keys() - signals.keys():
        known = f"The plugins define: {', '.join(signals)}." if signals else "Name its file with --set plugins=FILE."
        known += " A flow's own signal must be turned on before it takes a bound."
        raise UserError(f"signals.{min(unknown)} names no signal. {known}")
    return list(signals.values())


def plugin_signals_of(settings: RecipeSettings) -> list[Signal]:
    declared = settings.declared_signals
    signals = signals_of(settings.plugins, {name: None for name in settings.signals if name not in declared})
    if taken := [signal.name for signal in signals if signal.name in declared]:
        raise UserError(f"A plugin's signal has the name of the flow's own, {taken[0]}. Rename it.")
    return signals


def with_default_bounds(settings: Any) -> Any:
    """A recipe's settings, with both bounds of every signal."""
    defaults = settings.declared_signals | {
        signal.name: {"min": signal.spec.min, "max": signal.spec.max} for signal in plugin_signals_of(settings)
    }
    bounds = {name: default | settings.signals.get(name, {}) for name, default in defaults.items()}
    return settings.model_copy(update={"signals": bounds})


def _signals_in(module: ModuleType) -> list[Signal]:
    marked = (item for item in vars(module).items() if "jori_signal" in getattr(item[1], "__dict__", ()))
    return [Signal(name, function, module) for name, function in marked]


def recipes_in(module: ModuleType) -> dict[str, type["Recipe"]]:
    from jori.tasks.engine.recipe import Recipe

    classes = (value for value in vars(module).values() if inspect.isclass(value) and issubclass(value, Recipe))
    found = {recipe.name: recipe for recipe in classes if "name" in vars(recipe) and not recipe.is_built_in()}
    if wrong := [name for name in found if not _FLOW_NAME.fullmatch(name)]:
        raise UserError(f"A recipe cannot be named {wrong[0]!r}. Use small letters, digits, - and _.")
    for name, recipe in found.items():
        if not issubclass(recipe.Settings, RecipeSettings):
            raise UserError(f"The Settings of the recipe {name} must extend jori.Settings.")
        if required := [setting for setting, field in recipe.Settings.model_fields.items() if field.is_required()]:
            raise UserError(f"The setting {required[0]} of the recipe {name} needs a default.")
        for settings in settings_classes(recipe.Settings):
            for setting, field in settings.model_fields.items():
                if re.search(r"\b(frozen)?set\b", str(field.annotation), re.IGNORECASE):
                    raise UserError(
                        f"The setting {setting} of the recipe {name} is a set, whose order changes from one run to "
                        "the next. Make it a list."
                    )
        if isinstance(roles := inspect.getattr_static(recipe, "roles"), str):
            raise UserError(f"The roles of the recipe {name} must be a list, such as [{roles!r}].")
    return found


def _load(name: str) -> ModuleType:
    if name.lower().endswith(".py") or "/" in name:
        return _load_file(storage.absolute(name))
    installed = entry_points(group=ENTRY_POINT_GROUP, name=name)
    module_name = next((entry.module for entry in installed), name)
    package = module_name.partition(".")[0]
    spec = package.isidentifier() and (find_spec(package) or PathFinder.find_spec(package, [str(Path.cwd())]))
    if not spec:
        raise UserError(f"The plugin {name} is no .py file, installed module or entry point of the group jori.")
    if spec.submodule_search_locations is None and not installed and str(spec.origin).endswith(".py"):
        return _load_file(str(spec.origin))
    if not find_spec(package):
        sys.path.append(str(Path.cwd()))
    with _loading(name):
        return importlib.import_module(module_name)


def _load_file(path: str) -> ModuleType:
    if (file := storage.stat(path)) is None:
        raise UserError(f"The plugin {path} does not exist, or is not a file.")
    if file.size > MAX_PLUGIN_BYTES:
        raise UserError(f"The plugin {path} is over the limit of {MAX_PLUGIN_BYTES >> 20} MiB.")
    content = storage.read(path)
    module_name = MODULE_PREFIX + fingerprint(path, content.hex())[:12]
    if module_name not in sys.modules:
        with _loading(path):
            plugin = PluginFile(module_name, path, decode_source(content), str(Path.cwd()), pickle.dumps({}))
            module = _execute(plugin)
        data = {name: value for name, value in vars(module).items() if not name.startswith("__") and data_key(value)}
        module.__dict__["__jori_plugin__"] = plugin._replace(data=pickle.dumps(data))
    return sys.modules[module_name]


def _execute(plugin: PluginFile) -> ModuleType:
    """Runs it statement by statement. A worker may lack a file or a variable, so it takes the driver's plain data."""
    module = sys.modules[plugin.module_name] = ModuleType(plugin.module_name)
    module.__file__, namespace, data = plugin.path, vars(module), pickle.loads(plugin.data)
    linecache.cache[plugin.path] = len(plugin.source), None, plugin.source.splitlines(True), plugin.path
    try:
        flags = compile(plugin.source, plugin.path, "exec").co_flags & __future__.annotations.compiler_flag
        statements = statements_of(plugin.source)
        last_set_by = {name: statement for statement, names in statements for name in names & data.keys()}
        for statement, names in statements:
            try:
                exec(compile(ast.Module([statement], []), plugin.path, "exec", flags), namespace)
            except (OSError, KeyError):
                if not (shipped := names & data.keys()):
                    raise
                namespace.update({name: data[name] for name in shipped})
            # At once, since later statements may build objects from it. A literal is the same everywhere.
            if any(isinstance(node, ast.Call) for node in ast.walk(statement)):
                namespace.update({name: data[name] for name in names if last_set_by.get(name) is statement})
    except BaseException:
        del sys.modules[plugin.module_name]
        raise
    namespace.update(pickle.loads(plugin.data))  # the values by which the cache is keyed
    return module


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        hint, folder = "", Path(name).parent
        if isinstance(error, ModuleNotFoundError) and (folder / f"{error.name}.py").is_file():
            hint = ". A file cannot import the files beside it: make them a package, and name its module in `plugins`."
        raise UserError(f"The plugin {name} cannot be loaded: {describe_failure(error, name)}{hint}") from None


def describe_failure(error: BaseException, plugin: str) -> str:
    """The error, and the last line that ran in the plugin: a file's path, or the name of a module."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"SyntaxError: {error.msg}, at {error.filename}, line {error.lineno}: {(error.text or '').strip()}"
    package, where = plugin.partition(".")[0], ""
    for frame, number in traceback.walk_tb(error.__traceback__):
        module, path = frame.f_globals.get("__name__", ""), frame.f_code.co_filename
        if module.startswith(MODULE_PREFIX) or module.partition(".")[0] == package:
            where = f", at {path}, line {number}: {linecache.getline(path, number).strip()}"
    return f"{type(error).__name__}: {error}".removesuffix(": ") + where


def send_to_workers(run: "Run", modules: Sequence[ModuleType]) -> None:
    """Files go through the run's scratch folder, which every node sees, and each worker reads them once."""
    for module in modules:
        if plugin := vars(module).get("__jori_plugin__"):
            path = f"{run.scratch}/{plugin.module_name}"
            storage.write(path, pickle.dumps(plugin), durable=False)
            run.runner.preload(partial(_install, plugin.module_name, path))
        else:
            package = sys.modules[module.__name__.partition(".")[0]]
            folder = Path(next(iter(getattr(package, "__path__", [str(package.__file__)])))).parent
            run.runner.preload(partial(_import, module.__name__, str(folder)))


def _install(module_name: str, path: str) -> None:
    if getattr(sys.modules.get(module_name), "__jori_installed_from__", None) != path:
        plugin = pickle.loads(storage.read(path))
        with _loading(f"{plugin.path} (on a worker)"), _in_folder(plugin.working_directory):
            module = _execute(plugin)
        vars(module).update(__jori_plugin__=plugin, __jori_installed_from__=path)


def _import(module_name: str, folder: str) -> None:
    if module_name not in sys.modules:
        if not find_spec(module_name.partition(".")[0]):
            sys.path.append(folder)
        with _loading(f"{module_name} (on a worker; a package must be installed on every node)"):
            importlib.import_module(module_name)


def where_it_was_loaded(module_name: str) -> AbstractContextManager[Any]:
    """Workers run in a folder of their own, where a plugin's relative paths would lead nowhere."""
    plugin = getattr(sys.modules.get(module_name), "__jori_plugin__", None)
    return _in_folder(plugin.working_directory) if plugin else nullcontext()


def _in_folder(folder: str) -> AbstractContextManager[Any]:
    return chdir(folder) if Path(folder).is_dir() else nullcontext()
