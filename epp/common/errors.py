"""The error that any part raises for a mistake of the user's."""


class ConfigError(Exception):
    """The user's settings are wrong. The message is all they need, so it is shown with no traceback."""
