"""The failures that get one plain message instead of a traceback."""


class UserError(Exception):
    """Wrong usage, settings or input. Trying again unchanged cannot help."""


class RunError(Exception):
    """The run failed for a known cause outside its input, and can be started again."""
