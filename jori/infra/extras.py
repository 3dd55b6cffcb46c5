"""The plain install curates. Training and local models need the extra `all`."""

from importlib.util import find_spec

from jori.infra.errors import UserError


def check_torch(needing: str, *others: str) -> None:
    """Imports nothing. `others` are the modules that it takes besides torch and transformers."""
    if missing := [name for name in ("torch", "transformers", *others) if not find_spec(name)]:
        # pip takes an installed jori's extras from its metadata, whether it came from a folder, a wheel or git.
        raise UserError(
            f"{needing} needs jori's extra `all` (missing: {', '.join(missing)}). "
            "In the environment that has jori, run: pip install 'jori[all]'"
        )
