"""Tables whose conversations name places on a screenshot: their convention, and rows written in it."""

from jori.infra.errors import UserError
from jori.schemas.conversations import GUI_COLUMNS
from jori.tasks.data.coordinates.conventions import CHOICES, Convention, choose_convention, in_convention
from jori.tasks.data.images.load import is_too_thin
from jori.tasks.export.formats import TRAINERS
from jori.tasks.export.table import Row, Table
from jori.tasks.export.trainers import Unfit


def convention_for(table: Table, format: str, coordinates: str | None, max_pixels: int | None) -> Convention | None:
    if table.kind != "conversations" or not set(table.schema.names) >= GUI_COLUMNS:
        if coordinates is not None or max_pixels is not None:
            raise UserError(
                f"--coordinates and --max-pixels are for conversations with places, which the table {table.name} of "
                f"the flow {table.manifest.flow} does not hold."
            )
        return None
    if coordinates is None and format in TRAINERS:
        raise UserError(f"{format} needs --coordinates, for the model that you train. Choose one of: {CHOICES}.")
    return choose_convention("0-1" if coordinates is None else coordinates, max_pixels)


def placed(row: Row, convention: Convention | None) -> tuple[Row, tuple[int, int] | None]:
    """The row, and the size that its image must be given, if any."""
    if convention is None:
        return row, None
    row = in_convention(row, convention)
    if not convention.counts_pixels:
        return row, None
    size = row["width"], row["height"]
    if is_too_thin(*size) or convention.frame(*size) != size:
        raise Unfit("whose image the trainer would resize again, or refuse")
    return row, size
