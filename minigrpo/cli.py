"""The two commands. Each reads flags and makes one call; torch is imported only on the way to a model."""

import argparse
import io
import re
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import Field
from pathlib import Path
from typing import Any, NoReturn, get_origin

import minigrpo

from .backend.allocator import tune_allocator
from .config import MAPPINGS, OURS, REMOVED, SETTINGS, Config, Values, flag, parse_yaml, removed, unknown
from .errors import UserError, say
from .evidence.record import read_record
from .run.commands import ask, audit_reward, compare_runs, evaluate, rescore
from .run.settings import Choices, configured
from .run.stopping import command_line, is_out_of_memory, launcher
from .run.trust import Untrusted
from .task import Task
from .task.loader import shipped_tasks

# eval.py takes every flag, and its --help shows these.
EVAL_SETTINGS = {"task", "model", "data", "db", "reward", "out", "columns", "system", "max_prompt_tokens"}
EVAL_SETTINGS |= {"max_new_tokens", "eval_examples", "samples", "retry", "general", "device", "precision"}


class Parser(argparse.ArgumentParser):
    """Has a flag for every field of `Config`."""

    def __init__(self, usage: str, description: str, shown: Collection[str] = SETTINGS) -> None:
        usual: Any = {"argument_default": argparse.SUPPRESS, "allow_abbrev": False, "add_help": False}
        super().__init__(None, f"%(prog)s {usage}", description, **usual)
        self.add_argument("-h", "--help", action="store_true", help="list the flags, with the values that a run gets")
        self.add_argument("--config", metavar="FILE", type=Path, help="a YAML file of settings, which flags override")
        self.shown, groups = {}, {"common settings": self.add_argument_group("common settings")}
        for key, f in SETTINGS.items():
            if heading := f.metadata.get("heading"):
                group = groups[heading] = groups.get(heading) or self.add_argument_group(heading)
            action = group.add_argument(flag(key), **flag_options(f), help=argparse.SUPPRESS)
            if key in shown:
                self.shown[key] = action

    def add_options(self, options: dict[str, Any]) -> None:
        """A flag for each of a script's own options."""
        group = self.add_argument_group("this script's options")
        for name, default in options.items():
            if flag(name) in self._option_string_actions:
                raise UserError(f"the script's option {name!r} has the name of the flag {flag(name)}; rename it")
            form: Any = {"action": argparse.BooleanOptionalAction} if isinstance(default, bool) else {"metavar": "X"}
            shown = f"(default: {default})".replace("%", "%%")
            group.add_argument(flag(name), dest=f"options.{name}", help=shown, **form)

    def error(self, message: str) -> NoReturn:
        raise UserError(message)

    def flags(self, argv: Sequence[str] | None) -> Values:
        namespace, extra = self.parse_known_args(argv)
        if extra:
            name = extra[0].partition("=")[0]
            key = name.lstrip("-").replace("-", "_").removeprefix("no_")
            meant = flag(OURS[key]) if key in OURS else None
            raise removed(name) if key in REMOVED else unknown("flag", name, self._option_string_actions, meant)
        if "help" in namespace:
            self.show_help(vars(namespace))
        return vars(namespace)

    def show_help(self, flags: Values) -> NoReturn:
        """Show each setting's value under the other flags. With no task named, add where the built-in tasks differ."""
        layers = Choices(given_config(flags), flags.get("config")).layers()
        has_task = any(
            layer.get("task") or layer.get("reward", {}).keys() & {"functions", "parser"} for layer in layers
        )
        usual = vars(configured(layers, None if has_task else Task(), for_model=True)[0].config)
        built_in = [] if has_task else [name for name, is_built_in in shipped_tasks().items() if is_built_in]
        without_reward: list[Values] = [layer | {"reward": {}} for layer in layers]
        tasks = {
            name: vars(configured([*without_reward, {"task": name}], for_model=True)[0].config) for name in built_in
        }
        for key, action in self.shown.items():
            action.help = SETTINGS[key].metadata["help"]
            if SETTINGS[key].type in (int, float, str, bool):
                others = "".join(f"; {name}: {own[key]!r}" for name, own in tasks.items() if own[key] != usual[key])
                action.help += f" (default: {usual[key]!r}{others})".replace("%", "%%")
        self.print_help()
        self.exit()


def flag_options(f: Field[Any]) -> dict[str, Any]:
    if f.type is bool:
        return {"action": argparse.BooleanOptionalAction}
    by_type: dict[Any, str] = {int: "N", float: "X", dict[str, Any]: "KEY=VALUE"}
    form = f.metadata.get("form") or "|".join(f.metadata.get("choices", ())) or by_type.get(f.type, "TEXT")
    several = {"action": "extend", "nargs": "+"} if get_origin(f.type) in (list, dict) else {}
    return {"metavar": form, **several}


def mapping(key: str, items: list[str]) -> dict[str, Any]:
    """KEY=VALUE items, with values in YAML; or whole YAML mappings; or, for --reward, FILE.py:NAME."""
    result: dict[str, Any] = {}
    for item in items:
        name, equals, value = item.partition("=")
        if equals and name.replace("-", "_").isidentifier():
            result[name.replace("-", "_")] = parse_yaml(value, f"{flag(key)} {item}")
        elif key == "reward" and re.fullmatch(r"[^{].*\.py.*|[\w.]+:\w+", item):
            result.setdefault("functions", []).append(item)
        elif isinstance(whole := parse_yaml(item, f"{flag(key)} {item}"), dict):
            result |= whole
        else:
            raise UserError(f"{flag(key)} {item} must be KEY=VALUE{' or FILE.py:NAME' if key == 'reward' else ''}")
    return result


def given_config(flags: dict[str, Any]) -> Config:
    settings: Values = {}
    for key in flags.keys() & SETTINGS:
        value = flags[key]
        settings[key] = mapping(key, value) if key in MAPPINGS else ",".join(value) if type(value) is list else value
    own = {key.removeprefix("options."): value for key, value in flags.items() if key.startswith("options.")}
    return Config(**settings | {"options": settings.get("options", {}) | own})


def use_utf8(stream: object, encoding: str, errors: str) -> None:
    """Windows would read and write a file or a pipe in its code page, which has few of the world's letters."""
    if isinstance(stream, io.TextIOWrapper) and not stream.isatty():
        stream.reconfigure(encoding=encoding, errors=errors)


def piped_questions() -> Iterator[str]:
    use_utf8(sys.stdin, "utf-8-sig", "strict")
    try:
        yield from filter(None, map(str.strip, sys.stdin))
    except UnicodeDecodeError as error:
        raise UserError("the questions on standard input are not UTF-8 text; save them as UTF-8") from error


def command(function: Callable[..., int]) -> Callable[..., int]:
    """Take charge of the process: set its allocator and encoding, and end a user's mistake with status 2."""

    def guarded(argv: Sequence[str] | None = None, **options: Any) -> int:
        tune_allocator()
        for stream in (sys.stdout, sys.stderr):
            use_utf8(stream, "utf-8", "backslashreplace")
        try:
            return function(argv, **options)
        except Untrusted as error:
            again = [*launcher(), *sys.argv[1:]] if argv is None else []
            message = (
                f"{error.problem} If you trust it, {'run' if again else 'add'}: {command_line(again + error.flags)}"
            )
        except (UserError, OSError) as error:
            message = str(error)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            message = "out of memory. Lower --token-budget; if that is not enough, --prompts-per-step"
        except KeyboardInterrupt:
            return 130
        say(f"error: {message}")
        return 2

    return guarded


@command
def train_command(argv: Sequence[str] | None, train: Callable[..., Path] | None = None, **script: Any) -> int:
    """Run train.py's `train` with the flags. A script may pass what that takes, from `collect` to `options`."""
    parser = Parser("--task NAME [flags]", "Train a model with GRPO.")
    parser.add_argument("--resume", metavar="RUN_DIR", type=Path, help="continue this run; --steps extends it")
    if script:
        parser.add_argument("--trust-state", action="store_true", help="let --resume unpickle what someone else saved")
    parser.add_options(script.get("options") or {})
    flags = parser.flags(argv)
    if "resume" in flags and Path(str(flags.setdefault("out", flags["resume"]))).resolve() != flags["resume"].resolve():
        raise UserError("--resume continues a run in its own folder, so it takes no other --out")
    config, command = given_config(flags), launcher() if argv is None else ()
    train = train or minigrpo.train
    resume, trust_state = "resume" in flags, "trust_state" in flags
    train(config, resume=resume, trust_state=trust_state, file=flags.get("config"), command=command, **script)
    return 0


@command
def eval_command(argv: Sequence[str] | None) -> int:
    description = "Evaluate or ask a run or a model, or try a reward alone. Here --data is what to evaluate on."
    parser = Parser("[RUN_DIR ...] [flags]", description, EVAL_SETTINGS)
    parser.add_argument("runs", metavar="RUN_DIR", type=Path, nargs="*", default=[], help="a run; or runs to compare")
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--rescore", action="store_true", help="score the `completion` of each row of --data")
    modes.add_argument("--audit", action="store_true", help="try to cheat the reward; exit 1 if that works")
    modes.add_argument("--ask", nargs="?", metavar="QUESTION", help="answer it; with none, each line of stdin")
    parser.add_argument("--json", action="store_true", help="with --ask, print one JSON object for each question")
    flags = parser.flags(argv)
    runs = flags["runs"]
    if len(runs) > 1:
        if others := flags.keys() - {"runs", "out"}:
            raise UserError(f"{flag(min(others))} needs one run; several are compared as they were evaluated")
        return compare_runs(runs, Path(flags.get("out", ".")))
    choices = Choices(given_config(flags), flags.get("config"), read_record(runs[0]) if runs else None)
    if "ask" in flags:
        questions = piped_questions() if flags["ask"] is None else [flags["ask"]]
        return ask(choices, questions, "json" in flags)
    if "json" in flags:
        raise UserError("--json goes with --ask")
    return (rescore if "rescore" in flags else audit_reward if "audit" in flags else evaluate)(choices)
