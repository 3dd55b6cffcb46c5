"""Prompts are text files, NAME.LANGUAGE.txt, with blanks such as {{ question }}. A user may replace any."""

import functools
import re
from collections.abc import Set
from pathlib import Path

from jori.infra import storage
from jori.infra.errors import UserError
from jori.tasks.data.readers.records import BadRow, decoded
from jori.tasks.data.text.normal import nfc

Prompts = dict[str, str]  # by file name
_BLANK = re.compile(r"\{\{ *([a-z_]+) *\}\}")
_ESSENTIAL = {"question", "answer", "text", "wanted", "instruction", "place", "problem", "object", "steps", "trace"}
_ESSENTIAL |= {"goal"}
_OF_GROUNDING_PROMPTS = {"instruction", "width", "height"}
_MOST_BYTES = 1 << 20


def default_prompts(folder: Path | str) -> Prompts:
    return {path.name: path.read_text("utf-8").strip() for path in sorted(Path(folder).glob("*.txt"))}


def copy_prompts(folder_of_defaults: Path | None, folder: Path) -> int:
    """Leaves the files that are there already, and returns how many it wrote."""
    if folder_of_defaults is None:
        raise UserError("That flow asks no model, so it has no prompts.")
    missing = {name: text for name, text in default_prompts(folder_of_defaults).items() if not (folder / name).exists()}
    for name, text in missing.items():
        storage.write(str(folder.absolute() / name), f"{text}\n".encode())
    return len(missing)


def load_prompts(folder_of_defaults: Path, overrides: str | None, more_defaults: Prompts | None = None) -> Prompts:
    prompts = default_prompts(folder_of_defaults) | (more_defaults or {})
    if overrides is None:
        return prompts
    files = storage.list_files(storage.absolute(overrides), lambda name: name.lower().endswith(".txt"), 1)
    if not files:
        raise UserError(f"The prompts folder {overrides} has no .txt file. `jori prompts FLOW FOLDER` writes jori's.")
    for file in files:
        name = file.path.rpartition("/")[2].lower()
        if name not in prompts:
            raise UserError(f"{file.path} replaces no prompt. Their names are: {', '.join(prompts)}.")
        prompts[name] = _checked(file, set(_BLANK.findall(prompts[name])))
    return prompts


def read_prompt_file(path: str, blanks: set[str]) -> str:
    """A prompt that replaces none of jori's, and may leave out any of the blanks."""
    if not (file := storage.stat(storage.absolute(path))):
        raise UserError(f"The prompt file {path} does not exist.")
    return _checked(file, blanks, frozenset())


def _checked(file: storage.File, blanks: set[str], essential: Set[str] = _ESSENTIAL) -> str:
    if file.size > _MOST_BYTES:
        raise UserError(f"{file.path} is over the limit of {_MOST_BYTES >> 20} MiB for a prompt.")
    try:
        text = nfc(re.sub(r"\r\n?", "\n", decoded(storage.read(file.path), f"prompt {file.path}"))).strip()
    except BadRow as bad:
        raise UserError(bad.detail) from None
    if not text:
        raise UserError(f"The prompt {file.path} is empty.")
    if essential and blanks <= _OF_GROUNDING_PROMPTS and not _BLANK.search(text):
        text = _from_format_string(text, blanks)
    if unknown := set(_BLANK.findall(text)) - blanks:
        known = ", ".join(sorted(blanks)) or "none"
        raise UserError(
            f"{file.path} has the blank {{{{ {min(unknown)} }}}}, which jori cannot fill. It fills: {known}."
        )
    if lacking := (blanks & essential) - set(_BLANK.findall(text)):
        raise UserError(f"{file.path} must have the blank {{{{ {min(lacking)} }}}}, or the model would never see it.")
    return text


def _from_format_string(text: str, blanks: set[str]) -> str:
    """A model's maker publishes its prompt with Python's blanks: {height}, or {} for the only one."""
    for blank in blanks:
        text = text.replace(f"{{{blank}}}", f"{{{{ {blank} }}}}")
    if blanks == {"instruction"} and not _BLANK.search(text):
        return text.replace("{}", "{{ instruction }}")
    return text


def named(prompts: Prompts, *names: str) -> Prompts:
    return {file: text for file, text in prompts.items() if file.partition(".")[0] in names}


def fill(prompts: Prompts, name: str, language: str, /, **values: str) -> str:
    """In one pass, so a value stays text whatever it holds. Languages without prompts get the English ones."""
    return _BLANK.sub(lambda blank: values[blank[1]], _template(prompts, name, language))


def fill_one_of(prompts: Prompts, name: str, language: str, draw: int, /, **values: str) -> str:
    """For a file that has a wording a line, so that training does not see one alone."""
    wordings = _lines(_template(prompts, name, language))
    return _BLANK.sub(lambda blank: values[blank[1]], wordings[draw % len(wordings)])


def _template(prompts: Prompts, name: str, language: str) -> str:
    return prompts.get(f"{name}.{language}.txt") or prompts[f"{name}.en.txt"]


@functools.lru_cache
def _lines(text: str) -> list[str]:
    return [line for line in text.splitlines() if line.strip()]
