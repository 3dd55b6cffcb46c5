from typing import Annotated

import typer


def review(
    output: Annotated[str, typer.Argument(metavar="OUTPUT", help="A benchmark's output folder.", show_default=False)],
    reviewer: Annotated[str | None, typer.Option(metavar="NAME", help="Who reviews; otherwise the page asks.")] = None,
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65_535, help="On 127.0.0.1; 0 takes a free one.")] = 8765,
) -> None:
    """Serve a local page on which people accept or reject a benchmark's items."""
    from jori.infra import storage
    from jori.tasks.recipes.benchmark.review_server import serve_reviews

    serve_reviews(storage.absolute(output), port, reviewer)
