"""From presets, files and flags to one checked `Config`."""

import io
import re
from collections.abc import Collection, Iterator, Mapping
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any, ClassVar

from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML, ScalarNode, YAMLError
from ruamel.yaml.resolver import VersionedResolver

from steadydream.config import Config, Settings
from steadydream.errors import UsageError, suggest

Flat = dict[str, Any]  # settings by dotted name
GROUPS = {"env_kwargs"} | {name for name, field in Config.model_fields.items() if isinstance(field.default, Settings)}
FILE_NAME = "config.yaml"  # in a run's folder
MAX_FILE_BYTES = 100_000
# The names of Stable-Baselines3, CleanRL and DreamerV3. {0} is the prefix of a flag.
EQUIVALENTS = {
    "learning_rate": "{0}model.lr for the world model, {0}behavior.actor_lr and {0}behavior.critic_lr",
    "gamma": "{0}behavior.discount",
    "batch_size": "{0}replay.batch, which counts sequences of {0}replay.length decisions",
    "batch_length": "{0}replay.length",
    "buffer_size": "{0}replay.capacity",
    "learning_starts": "{0}prefill",
    "train_ratio": "{0}steps_per_update, set to replay.batch * replay.length / train_ratio",
    "train_freq": "{0}steps_per_update, set to train_freq / gradient_steps",
    "gradient_steps": "{0}steps_per_update, set to train_freq / gradient_steps",
    "total_timesteps": "{0}steps",
    "n_envs": "{0}envs",
    "num_envs": "{0}envs",
    "tau": "{0}behavior.slow_rate",
    "ent_coef": "{0}behavior.entropy",
    "gae_lambda": "{0}behavior.lam",
    "imag_length": "{0}horizon",
    "frame_skip": "{0}action_repeat",
    "eval_freq": "{0}eval.every",
    "n_eval_episodes": "{0}eval.episodes",
    "tensorboard_log": "{0}logdir",
}


class Resolver(VersionedResolver):
    """YAML 1.2 reads a bare `no` or `None` as text, which an env would take for true."""

    WORDS: ClassVar = {"yes": "true", "no": "false", "on": "true", "off": "false"}

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is ScalarNode:
            value = "null" if value == "None" else self.WORDS.get(value.lower(), value)
        return super().resolve(kind, value, implicit)


def _yaml(kind: str) -> YAML:
    yaml = YAML(typ=kind, pure=True)
    yaml.Resolver = Resolver
    return yaml


def declared(group: type[Settings] = Config, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every setting, by dotted name."""
    for name, field in group.model_fields.items():
        if isinstance(field.default, Settings):
            yield from declared(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field


def flatten(settings: Mapping[Any, Any], prefix: str = "") -> Flat:
    """Nested groups as dotted names. Each of the env's own arguments stays whole."""
    flat: Flat = {}
    for key, value in settings.items():
        name = f"{prefix}{key}"
        # At the top, a mapping is a group, even under a misspelt name.
        looks_like_one = isinstance(value, Mapping) and bool(value) and "." not in name and name != "wrappers"
        is_group = name in GROUPS or looks_like_one
        if is_group and not isinstance(value, Mapping | None):
            raise UsageError(f"{name} is a group of settings, and cannot be {value!r}; write {name}.NAME")
        entries = flatten(value or {}, f"{name}.") if is_group else {name: value}
        if twice := entries.keys() & flat.keys():
            raise UsageError(f"{min(twice)} is given twice")
        flat |= entries
    return flat


def build(flat: Flat) -> Config:
    known = dict(declared())
    nested: dict[str, Any] = {}
    for name, value in flat.items():
        if name not in known and not name.startswith("env_kwargs."):
            if name == "logdir":
                raise UsageError("logdir is not a setting, so that a file can repeat a run; give it as --logdir")
            advice = suggest_setting(name, known) or " `steadydream train --help` lists them."
            raise UsageError(f"there is no setting {name}.{advice}")
        group, dot, key = name.partition(".")
        if dot:
            nested.setdefault(group, {})[key] = value
        else:
            nested[name] = value
    try:
        return Config(**nested)
    except ValidationError as error:
        raise UsageError("; ".join({each["loc"][:2]: _explain(each) for each in error.errors()}.values())) from None


def change(config: Config, changes: Flat) -> Config:
    return build(flatten(config.model_dump()) | changes)


def suggest_setting(name: str, known: Collection[str], prefix: str = "") -> str:
    """Like `suggest`, but another library's name comes first, and then a name that only lacks its group."""
    if equivalent := EQUIVALENTS.get(name.removeprefix(prefix).rpartition(".")[2].lower()):
        return f" The equivalent is {equivalent.format(prefix)}."
    in_group = [each for each in known if each.endswith(f".{name.removeprefix(prefix)}")]
    return f" Did you mean {' or '.join(in_group)}?" if in_group else suggest(name, known)


def _explain(error: ErrorDetails) -> str:
    name = ".".join(map(str, error["loc"][:2]))
    reason = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if error["type"] == "missing":
        return "name an env, as in `steadydream train CartPole-v1`"
    if name.startswith(("env_kwargs.", "wrappers.")):
        return (
            f"{name} holds {error['input']!r}, but a run can store only finite numbers, text, booleans, null, lists "
            "and dicts with text keys. Use one of those, or make the env in a function of your own."
        )
    if name == "device":
        reason = "it should be auto, cpu, cuda or cuda:N"
    return f"{name} is {error['input']!r}, but {reason}" if name else reason


def differences(old: Config, new: Config) -> dict[str, tuple[Any, Any]]:
    before, after = flatten(old.model_dump()), flatten(new.model_dump())
    return {name: (before.get(name), after.get(name)) for name in before | after if before.get(name) != after.get(name)}


def parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        return _yaml("safe").load(text)
    except (YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{origin}, line {mark.line + 1}," if mark else origin
        problem = getattr(error, "problem", None) or " ".join(str(error).split())
        raise UsageError(f"{where} is not valid YAML (saved as UTF-8, indented with spaces): {problem}") from error


def parse_word(text: str, origin: str) -> Any:
    """One word of a command. A number, a yes or no, null, a list, a dict or a quotation is YAML; all else is text."""
    if text.lstrip().startswith(("[", "{", '"', "'")):
        return parse_whole(text, origin)
    if re.fullmatch(r"[\w.+~-]+", text) and not re.match(r"\d{4}-\d|---|\.\.\.", text):
        value = parse_yaml(text, origin)
        return value if isinstance(value, int | float | None) else text
    return text


def parse_whole(text: str, origin: str) -> Any:
    """YAML in a command, where a # is never meant as a comment."""
    try:
        value = parse_yaml(text, origin)
    except UsageError as error:
        raise UsageError(f"{error}. To mean text, put it in a second pair of quotes.") from error
    tokens = [each for each in _yaml("safe").scan(text) if each.start_mark.index < len(text)]
    end = tokens[-1].end_mark.index if tokens else 0
    if text[end:].strip():
        raise UsageError(f"{origin} would lose {text[end:].strip()!r} as a comment; put that text in quotes")
    return value


def to_yaml(data: Mapping[str, Any]) -> str:
    text = io.StringIO()
    _yaml("rt").dump(dict(data), text)
    return text.getvalue()


def read(file_or_preset: str | Path) -> Flat:
    path = Path(file_or_preset).expanduser()
    if not path.exists() or path.is_dir():
        return preset(str(file_or_preset))
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    if len(content) > MAX_FILE_BYTES:
        raise UsageError(f"{path} is over {MAX_FILE_BYTES:,} bytes, which is too large for a settings file")
    settings = parse_yaml(content, str(path))
    if not isinstance(settings, dict | None):
        raise UsageError(f"{path} must hold lines of the form `name: value`, with a space after the colon")
    return flatten(settings or {})


def preset(name: str) -> Flat:
    return dict(_read_preset(name))


@cache
def _read_preset(name: str) -> Flat:
    files = resources.files("steadydream.configs").iterdir()
    presets = {file.name.removesuffix(".yaml"): file for file in files if file.name.endswith(".yaml")}
    if name not in presets:
        raise UsageError(
            f"{name} is neither a file nor a preset ({', '.join(sorted(presets))}).{suggest(name, presets)}"
        )
    return flatten(parse_yaml(presets[name].read_bytes(), name))
