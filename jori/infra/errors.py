"""The failures that get one plain message instead of a traceback."""


class UserError(Exception):
    """Wrong usage, settings or input. Trying again unchanged cannot help."""


class RunError(Exception):
    """The run failed for a known cause outside its input, and can be started again."""


def describe(error: Exception) -> str:
    return f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)
