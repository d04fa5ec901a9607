"""The two commands. Each reads flags and makes one call; torch is imported only on the way to a model."""

import argparse
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn, get_origin

from .backend.allocator import tune_allocator
from .config import Config, parse_yaml, read_settings
from .errors import UserError, is_out_of_memory, say, unknown
from .run.commands import ask, audit_reward, compare_runs, evaluate, rescore
from .run.paths import relocated


class Parser(argparse.ArgumentParser):
    """Has a flag for every field of `Config`."""

    def __init__(self, description: str) -> None:
        super().__init__(description=description, argument_default=argparse.SUPPRESS, allow_abbrev=False)
        self.add_argument("--config", metavar="FILE", help="a YAML file of these settings; flags beat it")
        group = self.add_argument_group("settings")
        for f in fields(Config):
            options: dict[str, Any] = {"metavar": "|".join(f.metadata.get("choices", [f.name.split("_")[-1].upper()]))}
            if f.type is bool:
                options = {"action": argparse.BooleanOptionalAction}
            elif get_origin(f.type) in (list, dict):
                options |= {"action": "extend", "nargs": "+"}
            default = f" (default: {f.default})" if type(f.default) in (int, float, str) else ""
            group.add_argument(f"--{f.name.replace('_', '-')}", help=f.metadata["help"] + default, **options)

    def error(self, message: str) -> NoReturn:
        raise UserError(message)

    def flags(self, argv: Sequence[str] | None) -> dict[str, Any]:
        namespace, extra = self.parse_known_args(argv)
        if extra:
            raise unknown("flag", extra[0].partition("=")[0], self._option_string_actions)
        return vars(namespace)


def mapping(flag: str, items: list[str]) -> dict[str, Any]:
    """KEY=VALUE items, with values in YAML; or whole YAML mappings; or, for --reward, FILE.py:NAME."""
    result: dict[str, Any] = {}
    for item in items:
        key, equals, value = item.partition("=")
        if equals and key.replace("-", "_").isidentifier():
            result[key.replace("-", "_")] = parse_yaml(value, f"{flag} {item}")
        elif flag == "--reward" and re.fullmatch(r"[^{].*\.py.*|[\w.]+:\w+", item):
            result.setdefault("functions", []).append(item)
        elif isinstance(whole := parse_yaml(item, f"{flag} {item}"), dict):
            result |= whole
        else:
            raise UserError(f"{flag} {item} must be KEY=VALUE" + " or FILE.py:NAME" * (flag == "--reward"))
    return result


def configure(flags: dict[str, Any], run: Path | None = None) -> Config:
    """The defaults, then a run's record, then --config, then the flags."""
    if run and not (run / "config.yaml").is_file():
        raise UserError(f"{run} is not a run folder: it has no config.yaml")
    settings = read_settings(run / "config.yaml") if run else {}
    if run:
        settings = {key: value for key, value in vars(relocated(Config(**settings), run)).items() if key in settings}
    settings |= read_settings(Path(flags["config"])) if "config" in flags else {}
    # A record holds values that suit only its algorithm, its model, or its choice of adapters or all weights.
    for key, dependants in {"algorithm": ("clip_low", "clip_high"), "model": ("revision",)}.items():
        if key in flags and settings.get(key, flags[key]) != flags[key]:
            settings = {name: value for name, value in settings.items() if name not in dependants}
    if "lora_rank" in flags.keys() & settings and (flags["lora_rank"] == "0") != (settings["lora_rank"] == 0):
        settings = {name: value for name, value in settings.items() if not name.endswith("learning_rate")}
    for f in fields(Config):
        if f.name in flags and get_origin(f.type) is dict:
            settings[f.name] = settings.get(f.name, {}) | mapping(f"--{f.name.replace('_', '-')}", flags[f.name])
        elif f.name in flags:
            settings[f.name] = ",".join(flags[f.name]) if get_origin(f.type) is list else flags[f.name]
    return Config(**settings)


def command(function: Callable[..., int]) -> Callable[..., int]:
    """Take charge of the process: tune its allocator, and end a user's mistake with status 2 and one message."""

    def guarded(argv: Sequence[str] | None = None, **options: Any) -> int:
        tune_allocator()
        try:
            return function(argv, **options)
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
def train_command(argv: Sequence[str] | None, **functions: Any) -> int:
    """A script of your own may pass `train`'s `advantages`, `loss` or `collect`, and so has all the flags."""
    parser = Parser("Train a model with GRPO.")
    parser.add_argument("--resume", metavar="RUN_DIR", type=Path, help="continue this run; --steps extends it")
    flags = parser.flags(argv)
    if "resume" in flags and Path(flags.get("out", flags["resume"])) != flags["resume"]:
        raise UserError("--resume continues a run in its own folder, so it takes no other --out")
    config = configure(flags | ({"out": flags["resume"]} if "resume" in flags else {}), flags.get("resume"))
    from .run.stopping import launcher
    from .run.training import train

    train(config, resume="resume" in flags, command=launcher() if argv is None else (), **functions)
    return 0


@command
def eval_command(argv: Sequence[str] | None) -> int:
    parser = Parser("Evaluate or ask a run or a model, or try a reward alone. Here --data is what to evaluate on.")
    parser.add_argument(
        "runs", metavar="RUN_DIR", type=Path, nargs="*", default=[], help="one run; or several to compare"
    )
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--rescore", action="store_true", help="score the `completion` of each row of --data")
    modes.add_argument("--audit", action="store_true", help="try to cheat the reward; exit 1 if that works")
    modes.add_argument("--ask", nargs="?", metavar="QUESTION", help="answer it; with none, each line of stdin")
    parser.add_argument("--json", action="store_true", help="with --ask, print one JSON object for each question")
    flags = parser.flags(argv)
    runs = flags["runs"]
    if len(runs) > 1:
        if others := flags.keys() - {"runs", "out"}:
            raise UserError(
                f"--{min(others).replace('_', '-')} needs one run; several are compared as they were evaluated"
            )
        return compare_runs(runs, Path(flags.get("out", ".")))
    config = configure(flags, *runs)
    if "ask" in flags:
        questions = filter(None, map(str.strip, sys.stdin)) if flags["ask"] is None else [flags["ask"]]
        return ask(config, runs[0] if runs else None, questions, "json" in flags)
    if "json" in flags:
        raise UserError("--json goes with --ask")
    if "rescore" in flags:
        return rescore(config)
    if "audit" in flags:
        return audit_reward(config)
    if "data" in flags and "eval_data" not in flags:
        config.data, config.eval_data = None, config.data
    # The `out` and `eval_examples` of a file are meant for training.
    out = Path(flags["out"]) if "out" in flags else None
    return evaluate(config, runs[0] if runs else None, out, config.eval_examples if "eval_examples" in flags else None)
