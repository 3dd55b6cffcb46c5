"""Keeps text from acting as a terminal's control codes, a model's control tokens or a trainer's marks."""

import functools
import logging
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast

_BIDI_CONTROLS = r"\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069"
_BIDI_CONTROL = re.compile(f"[{_BIDI_CONTROLS}]")
# All but tab and line feed. A surrogate stands for a byte of a file name, and would be written as that byte.
_CONTROL = re.compile(rf"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff{_BIDI_CONTROLS}]")


def printable(text: object) -> str:
    return _CONTROL.sub("\ufffd", str(text))


def printable_json(text: str) -> str:
    """JSON, or YAML with JSON values, that still parses to the same strings."""
    return _CONTROL.sub(lambda control: f"\\u{ord(control[0]):04x}", text)


class _FilteredStream:
    def __init__(self, stream: TextIO, unwanted: re.Pattern[str] = _CONTROL) -> None:
        self._stream, self._unwanted = stream, unwanted

    def write(self, text: str) -> int:
        return self._stream.write(self._unwanted.sub("\ufffd", text))

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    @property
    def rich_proxied_file(self) -> "_FilteredStream":
        """Rich writes here instead, since it draws with escape codes. Its text must be made printable beforehand."""
        return _FilteredStream(self._stream, _BIDI_CONTROL)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def printable_streams() -> Iterator[None]:
    """Covers all that Python code writes to stdout and stderr, tracebacks and other libraries included."""
    stdout, stderr = (cast(TextIO, _FilteredStream(stream)) for stream in (sys.stdout, sys.stderr))
    with redirect_stdout(stdout), redirect_stderr(stderr):
        yield


class PrintableLogRecord(logging.LogRecord):
    """For `logging.setLogRecordFactory`, which also reaches the tracebacks that Prefect logs by itself."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if self.exc_info:
            self.exc_text = printable(logging.Formatter().formatException(self.exc_info))

    def getMessage(self) -> str:
        return printable(super().getMessage())


# Grounding tokens such as <|box_start|> are not among these: a conversation may mean those.
_TURN_TOKENS = r"<\|(?:im_start|im_end|endoftext|eot_id)\|>"
_MEDIA_TOKENS = (
    r"<\|[\w-]*(?:image|img|video|audio|vision_)[\w-]*\|?>|<[\w-]*(?:image|img|video|audio)\|>"
    r"|<(?:start|end)_of_(?:turn|image|audio|utterance)>|<(?:image|audio|video)_soft_token>"
    r"|<IMG_CONTEXT>|<fake_token_around_image>|<global-img>"
)
# What any model's server might take for media or for the end of a turn.
_PLACEHOLDER = (
    r"(?i)</?\|?[\w-]*(?:image|img|video|audio|vision_|_of_turn)[\w-]*\|?>"
    rf"|{_TURN_TOKENS}|\{{\{{(?:image|video|audio)\}}\}}|\[IMG\]"
)


def _broken_up(match: Any) -> str:
    return f"{match[0][0]} {match[0][1:]}"


def as_text(text: str) -> str:
    """For a request to a model of any kind. Puts a space after the first character of every placeholder."""
    return _compiled(_PLACEHOLDER).sub(_broken_up, text)


def escaped_for_trainer(text: str, marks: tuple[str, ...]) -> str:
    """Breaks up the trainer's own marks, and control tokens, which trainers leave to the tokenizer. HTML stays."""
    return _trainer_pattern(marks).sub(_broken_up, text) if "<" in text else text


@functools.cache
def _trainer_pattern(marks: tuple[str, ...]) -> Any:
    return _compiled("|".join([*map(re.escape, marks), _TURN_TOKENS, _MEDIA_TOKENS]))


@functools.cache
def _compiled(pattern: str) -> Any:
    import re2  # here, since every command imports this module

    return re2.compile(pattern)
