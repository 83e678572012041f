"""A flag for every setting, and a parser whose complaints are one line."""

import argparse
import re
from collections.abc import Sequence
from typing import Any, Literal, NoReturn, get_args, get_origin

from steadydream import settings
from steadydream.errors import UsageError

BOOLEAN_WORDS = ("true", "false", "yes", "no", "on", "off", "1", "0", "none")
SHIELD = "\x85"  # goes before a negative number. To int and float it is a space, and no one types it.
METAVARS: dict[Any, str] = {int: "N", float: "X", bool: "true|false"}
METAVARS |= {kind | None: text for kind, text in METAVARS.items()}


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, usage: str, description: str | None) -> None:
        self._flags: set[str] = set()
        super().__init__(prog, usage, description, allow_abbrev=False, argument_default=argparse.SUPPRESS)

    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        self._flags.update(names)
        return super().add_argument(*names, **options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")

    def add_settings(self, listed: bool = True, skip: Sequence[str] = ()) -> None:
        groups: dict[str, Any] = {}
        for name, field in settings.declared():
            if name in ("env", *skip):
                continue
            title = f"{name.partition('.')[0]} settings" if "." in name else "settings"
            groups[title] = groups.get(title) or self.add_argument_group(title)
            kind = field.annotation
            metavar = "|".join(get_args(kind)) if get_origin(kind) is Literal else METAVARS.get(kind, "VALUE")
            default = "unset" if field.default is None else field.default
            text = f"{field.description} [{default}]" if listed else argparse.SUPPRESS
            shape: dict[str, Any] = {"metavar": metavar}
            if name == "wrappers":
                shape = {"metavar": "MODULE:NAME", "nargs": "+", "action": "extend"}
            groups[title].add_argument(f"--{name}", help=text, **shape)
            self._flags.add(f"--{name}")

    def parse(self, words: Sequence[str]) -> dict[str, Any]:
        """The arguments that were given, by name."""
        values = vars(self.parse_intermixed_args(self._normalise(words)))
        return {name: _read_value(name, _unshield(value)) for name, value in values.items()}

    def _normalise(self, words: Sequence[str]) -> list[str]:
        """Accept a yes-or-no setting with no value, and a number such as -1e3, which argparse takes for a flag."""
        switches = {f"--{name}" for name, field in settings.declared() if field.annotation in (bool, bool | None)}
        result = []
        for word, following in zip(words, [*words[1:], ""], strict=False):
            if word.startswith("--") and word != "--":
                typed, equals, value = word.partition("=")
                word = self._known_flag(typed) + equals + value
                if word in switches and following.lower() not in BOOLEAN_WORDS:
                    word += "=true"
            elif re.match(r"-\.?\d", word):
                word = SHIELD + word
            result.append(word)
        return result

    def _known_flag(self, typed: str) -> str:
        """Dashes may stand for underscores. Each of the env's arguments becomes a flag when it is met."""
        group, _, key = typed.partition(".")
        if key and group.replace("env-", "env_") == "--env_kwargs" and "--env_kwargs" in self._flags:
            if (flag := f"--env_kwargs.{key}") not in self._flags:
                self.add_argument(flag, dest=flag[2:])
        elif (flag := "--" + typed[2:].replace("-", "_")) not in self._flags:
            advice = settings.suggest_setting(flag, self._flags, prefix="--")
            raise UsageError(f"there is no flag {flag}.{advice} See `{self.prog} --help`.")
        return flag


def _unshield(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_unshield, value))
    return value.removeprefix(SHIELD) if isinstance(value, str) else value


def read_axes(groups: list[list[str]]) -> dict[str, list[Any]]:
    """Each `--vary SETTING VALUE ...`."""
    axes: dict[str, list[Any]] = {}
    for name, *values in groups:
        if name in axes:
            raise UsageError(f"{name} is varied twice; give all its values after one --vary")
        axes[name] = [_read_value(name, value) for value in values]
    return axes


def read_options(words: list[str]) -> dict[str, Any]:
    """Each `OPTION=VALUE`."""
    if odd := [word for word in words if "=" not in word]:
        raise UsageError(f"{odd[0]} should have the form OPTION=VALUE, as in timeout_min=30")
    return {name: settings.parse_word(value, name) for name, _, value in (word.partition("=") for word in words)}


def _read_value(name: str, value: Any) -> Any:
    """Settings stay text until their types are checked. Those that reach the user's own code have no types."""
    if name == "wrappers":
        words = [value] if isinstance(value, str) else value
        return [settings.parse_whole(word, "--wrappers") for word in words if word.lower() != "none"]
    if name in ("env_kwargs", "eval.env_kwargs"):
        return settings.parse_whole(value, f"--{name}")
    return settings.parse_word(value, f"--{name}") if name.startswith("env_kwargs.") else value
