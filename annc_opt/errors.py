"""The errors that reach the user as one line, with no traceback."""


class ModelError(Exception):
    """Input that cannot be used. The message is one line that names the file and the cause."""


class OutputError(ModelError):
    """The model is sound, but cannot be written in the way that was asked for."""
