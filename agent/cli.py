"""Arguments to calls, and errors to exit codes."""

import json
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib.metadata import version

import steadydream
from steadydream.errors import Interrupted, RunError, UsageError, suggest
from steadydream.flags import Parser, read_axes, read_options

ENV_HELP = "a Gymnasium id (CartPole-v1), module:Id for your own env, or dmc:DOMAIN-TASK"
OTHER_ENV_HELP = "the env, if the run has no id for it, as after training on logs alone"
CORE_HELP = "where the run's own core is now [where it was]"
CONFIG_HELP = "a YAML file of settings, or a preset: debug, size1m, size12m. Flags override it."


def train(parser: Parser, words: Sequence[str]) -> None:
    """Train a new agent."""
    parser.usage = "%(prog)s ENV [options]"
    parser.add_argument("env", nargs="?", default=None, metavar="ENV", help=ENV_HELP)
    parser.add_argument("--logdir", metavar="DIR", help="the run's folder [a new one under runs/]")
    parser.add_argument("--config", metavar="FILE_OR_PRESET", help=CONFIG_HELP)
    parser.add_argument("--data", metavar="ID_OR_FOLDER", help="learn from this Minari data set first; ENV is optional")
    parser.add_argument("--init", metavar="DIR", help="start from the weights of this run")
    parser.add_settings()
    parser.epilog = (
        "Defaults are in brackets. dmc: tasks and some kinds of space change a few of them; the run prints which."
    )
    arguments = parser.parse(words)
    steadydream.train(**arguments)


def resume(parser: Parser, words: Sequence[str]) -> None:
    """Continue a run from its last checkpoint."""
    parser.add_argument("logdir", metavar="DIR", help="the run's folder")
    parser.add_argument("--steps", metavar="N", help="the new total of steps [the run's own]")
    parser.add_argument("--env", metavar="ENV", help=OTHER_ENV_HELP)
    parser.add_settings(listed=False, skip=["steps"])
    parser.epilog = "Any flag of `steadydream train` either takes effect or is refused by name."
    arguments = parser.parse(words)
    steadydream.resume(**arguments)


def evaluate(parser: Parser, words: Sequence[str]) -> None:
    """Score a run on fresh episodes."""
    parser.add_argument("path", metavar="DIR", help="a run's folder, or a checkpoint file such as its best.pt")
    parser.add_argument("--episodes", metavar="N", help="how many [the run's eval.episodes]")
    parser.add_argument("--seed", metavar="S", help="which episodes [the run's seed]")
    parser.add_argument("--video", metavar="FILE.gif", help="also film the first episode, up to 1,000 frames")
    _measure("evaluate", parser, words)


def export(parser: Parser, words: Sequence[str]) -> None:
    """Write a policy as an ONNX model, which runs without torch."""
    parser.usage = "%(prog)s DIR FILE.onnx [options]"
    parser.add_argument("path", metavar="DIR", help="a run's folder, or a checkpoint file such as its best.pt")
    parser.add_argument("file", metavar="FILE.onnx", help="where to write the model")
    parser.add_argument("--core", metavar="MODULE:NAME", help=CORE_HELP)
    arguments = parser.parse(words)
    print(f"Wrote {steadydream.export(**arguments)}")


def compare(parser: Parser, words: Sequence[str]) -> None:
    """Compare horizons, cores or other settings over paired seeds."""
    parser.usage = "%(prog)s ENV [ENV ...] [--horizons H ...] [--cores CORE ...] [--vary SETTING VALUE ...] [options]"
    parser.add_argument("env", nargs="+", metavar="ENV", help=f"{ENV_HELP}. Several also get an aggregate.")
    parser.add_argument("--horizons", nargs="+", metavar="H", help="the imagination horizons")
    parser.add_argument("--cores", nargs="+", metavar="CORE", help="any values of `train --core` [gated]")
    parser.add_argument(
        "--vary",
        nargs="+",
        action="append",
        metavar=("SETTING", "VALUE"),
        help="any other setting, as in --vary model.lr 1e-3 3e-3; may be repeated",
    )
    parser.add_argument("--seeds", type=int, metavar="N", help="how many seeds, counting up from --seed [8]")
    parser.add_argument("--solved", type=float, metavar="X", help="the return that counts as solved [the env's own]")
    parser.add_argument("--logdir", metavar="DIR", help="the study's folder [one under runs/, named by the settings]")
    parser.add_argument("--jobs", type=int, metavar="N", help="runs at a time [one a core; 1 on an env of your own]")
    parser.add_argument("--slurm", nargs="*", metavar="OPTION=VALUE", help="run on Slurm, with these submitit options")
    parser.add_argument("--config", metavar="FILE_OR_PRESET", help=CONFIG_HELP)
    parser.add_settings(listed=False)
    parser.epilog = "Any flag of `steadydream train` applies to all runs. The same command continues a stopped study."
    arguments = parser.parse(words)
    arguments["vary"] = read_axes(arguments.get("vary", []))
    if "slurm" in arguments:
        arguments["slurm"] = read_options(arguments["slurm"])
    _show(steadydream.compare(**arguments))


def report(parser: Parser, words: Sequence[str]) -> None:
    """Rebuild the report of a comparison or a stability study from its runs."""
    parser.add_argument("logdir", metavar="DIR", help="the study's folder")
    arguments = parser.parse(words)
    _show(steadydream.report(**arguments))


def inspect(parser: Parser, words: Sequence[str]) -> None:
    """Measure how far a run's imagination can be trusted."""
    parser.add_argument("path", metavar="DIR", help="a run's folder, or a checkpoint file")
    parser.add_argument("--steps", type=int, metavar="N", help="the most steps that the env may make [about 4,500]")
    parser.epilog = "It plays fresh episodes, and writes inspect.html beside the checkpoint."
    _measure("inspect", parser, words)


def stability(parser: Parser, words: Sequence[str]) -> None:
    """Test the gated transition's predictions on a small plant."""
    parser.usage = "%(prog)s SYSTEM [options]"
    parser.add_argument("system", metavar="SYSTEM", help="duffing, duffing-double-well, pendulum or cartpole")
    parser.add_argument("--seeds", type=int, metavar="N", help="how many seeds, counting up from --seed [8]")
    parser.add_argument("--seed", type=int, metavar="S", help="the first seed [0]")
    parser.add_argument("--updates", type=int, metavar="N", help="training updates in each trial [1500]")
    parser.add_argument("--logdir", metavar="DIR", help="the study's folder [runs/stability-SYSTEM]")
    parser.add_argument("--jobs", type=int, metavar="N", help="trials at a time [one for each core]")
    parser.epilog = "The same command continues a stopped study."
    arguments = parser.parse(words)
    _show(steadydream.stability(**arguments))


def _measure(function: str, parser: Parser, words: Sequence[str]) -> None:
    """The function comes by name, so that --help does not wait for its imports."""
    parser.add_argument("--env", metavar="ENV", help=OTHER_ENV_HELP)
    parser.add_argument("--core", metavar="MODULE:NAME", help=CORE_HELP)
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")
    arguments = parser.parse(words)
    as_json = arguments.pop("json", False)
    with redirect_stdout(sys.stderr):  # an env may print
        result = getattr(steadydream, function)(**arguments)
    print(json.dumps(result.as_dict()) if as_json else result)


def _show(study: object) -> None:
    print(study)
    if getattr(study, "problems", None):
        raise RunError("some runs have no result; the same `compare` command tries them again")


COMMANDS = {each.__name__: each for each in (train, resume, evaluate, inspect, export, compare, stability, report)}


def dispatch(words: Sequence[str]) -> None:
    name, *rest = words or ["--help"]
    if name in ("-h", "--help"):
        listing = "\n".join(f"  {each:11}{command.__doc__}" for each, command in COMMANDS.items())
        print(f"usage: steadydream COMMAND [--help]\n\n{listing}\n\nStart with: steadydream train CartPole-v1")
    elif name == "--version":
        print(version("steadydream"))
    elif name in COMMANDS:
        command = COMMANDS[name]
        command(Parser(prog=f"steadydream {name}", usage="%(prog)s DIR [options]", description=command.__doc__), rest)
    else:
        raise UsageError(
            f"there is no command {name}; the commands are {', '.join(COMMANDS)}.{suggest(name, COMMANDS)}"
        )


def main(words: Sequence[str] | None = None) -> int:
    try:
        dispatch(sys.argv[1:] if words is None else words)
    except (UsageError, RunError, OSError) as error:
        print(f"steadydream: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt as error:
        print(f"steadydream: {str(error) or 'stopped'}", file=sys.stderr)
        return 128 + (error.signum if isinstance(error, Interrupted) else signal.SIGINT)
    return 0
