"""A command line as Go programs read it, on top of argparse."""

import argparse
import difflib
import re
from collections.abc import Callable, Iterator
from typing import NoReturn, TypeVar

from epp.common.errors import ConfigError

T = TypeVar("T")


def switch(written: str) -> bool:
    if written.lower() not in ("1", "t", "true", "0", "f", "false"):
        raise ValueError(f"{written!r} is neither true nor false")
    return written.lower() in ("1", "t", "true")


def comma_list(item: Callable[[str], T]) -> Callable[[str], list[T]]:
    return lambda written: [item(part.strip()) for part in written.split(",") if part.strip()]


class GoFlags(argparse.ArgumentParser):
    """Takes `--name value` and `--name=value`, with one dash or two. A flag whose type is `switch` may stand alone."""

    def parse(self, arguments: list[str]) -> argparse.Namespace:
        return self.parse_args(list(self._joined(iter(arguments))))

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message.removeprefix('argument ').rstrip('.')}. See `{self.prog} --help`.")

    def _joined(self, arguments: Iterator[str]) -> Iterator[str]:
        """Each flag as `--name=value`, leaving argparse nothing to guess."""
        actions = self._option_string_actions
        # Templates leave empty arguments behind, and Go ignores them.
        for argument in filter(None, arguments):
            if not argument.startswith("-"):
                self.error(f"{argument!r} belongs to no flag. A switch takes its value like --secure-serving=false")
            written, equals, value = re.sub(r"^-v(?=\d)", "-v=", argument).partition("=")
            # The Go EPP's first releases spelt their flags like --configFile.
            name = "--" + re.sub("(?<=[a-z])[A-Z]", r"-\g<0>", written.lstrip("-")).lower()
            if name in ("--h", "--help"):
                yield "--help"
                continue
            if name not in actions:
                close = difflib.get_close_matches(name, actions, n=1)
                self.error(f"unknown flag {written}" + (f". The nearest is {close[0]}" if close else ""))
            if not equals:
                value = "true" if actions[name].type is switch else next(arguments, "--")
                if value.startswith("--") and not value.startswith("---"):  # Three dashes open a YAML document.
                    self.error(f"{name} needs a value")
            if value:
                yield f"{name}={value}"

    def _get_value(self, action: argparse.Action, written: str) -> object:
        """argparse would replace a ValueError's message, which names the fix, by the name of the function."""
        try:
            return action.type(written) if callable(action.type) else written
        except ValueError as cause:
            raise argparse.ArgumentError(action, str(cause)) from None
