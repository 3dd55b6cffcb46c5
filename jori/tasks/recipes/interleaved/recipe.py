"""What comes before the steps of the interleaved flow: finding and checking the input, and warming up workers."""

from jori.infra.errors import UserError
from jori.schemas.interleaved import InterleavedSettings
from jori.tasks.engine.run import Run, find_shards
from jori.tasks.engine.shards import peek_at_source
from jori.tasks.recipes.interleaved.measure import reading_recipe, warm_up

__all__ = ["check_input", "find", "warm_up"]

find = find_shards


def check_input(run: Run[InterleavedSettings]) -> None:
    from jori.tasks.data.text.fasttext_file import load_model

    code = run.settings.language.code
    if code not in ("ko", "en") and code not in load_model().languages:
        raise UserError(f"language.code cannot be {code!r}. Choose from: {' '.join(sorted(load_model().languages))}.")
    remapped = run.head is not None and run.head.manifest.settings["columns"] != run.settings.columns.model_dump()
    peek_at_source(run, reading_recipe(run), even_unchanged=remapped)
