"""What comes before the steps of the pdf and benchmark flows: finding and checking the input, and warming up."""

from jori.schemas.pdf import PdfSettings
from jori.tasks.engine.models import check_servers
from jori.tasks.engine.run import Run
from jori.tasks.recipes.pdf.gate import check_gate_files
from jori.tasks.recipes.pdf.reading import has_unread
from jori.tasks.recipes.pdf.setup import set_up
from jori.tasks.recipes.pdf.sources import find_documents
from jori.tasks.recipes.pdf.staging import warm_up

__all__ = ["check_input", "find", "warm_up"]

find = find_documents


def check_input(run: Run) -> None:
    """A run that has nothing to read may need no server at all, and checks each when it first does."""
    if isinstance(run.settings, PdfSettings):
        check_gate_files(run.settings.edu)
    setup = set_up(run.settings)
    if has_unread(run, setup):
        check_servers(run, setup.roles)
