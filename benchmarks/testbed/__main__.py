"""Is an idea better than plain GRPO? Trains both on a small model, and gives a verdict. See benchmarks/README.md.

python -m benchmarks.testbed                       plain GRPO alone
python -m benchmarks.testbed examples/maxrl.py     a script beside it
python -m benchmarks.testbed -- --beta 0           a setting beside it; after a script, the flags are the script's
"""

import argparse
import re
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

from minigrpo import UserError
from minigrpo.backend.files import read_lines
from minigrpo.errors import read_json, say
from minigrpo.evidence.pooling import compared, differing, read_run
from minigrpo.evidence.report import write_report
from minigrpo.evidence.tables import aligned

from .routes import Routes
from .trials import CODE, HERE, ROOT, Arm, Trial, base_model, run_all, version

SWEEP = (1 / 4, 1 / 2, 1, 2)  # times plain GRPO's best rate
SWEEP_SEEDS = (1000, 1001)  # which no row of the table has

PLAIN = Arm("plain GRPO")
# Each with its share of plain GRPO's rate
IDEAS = {"maxrl": 1, "high_entropy": 0.5, "entropy_bonus": 1, "redraw": 1, "right_answer": 1, "replay": 1, "lion": 2}
TABLE = [
    PLAIN,
    Arm("other seeds", flags=("--seed", "100", "--learning-rate", str(Routes.learning_rate))),
    Arm("a tenth of the rate", flags=("--learning-rate", f"{Routes.learning_rate / 10:g}")),
    Arm("no baseline", HERE / "no_baseline.py", share_of_rate=0.5),
    Arm("dr_grpo", flags=("--algorithm", "dr_grpo"), share_of_rate=0.5),
    Arm("dapo", flags=("--algorithm", "dapo")),
    *(
        Arm(f"{name}, 4 minibatches", flags=("--algorithm", name, "--minibatches", "4"), share_of_rate=0.5)
        for name in ("grpo", "gspo", "cispo")
    ),
    *(Arm(f"{name}.py", ROOT / "examples" / f"{name}.py", share_of_rate=share) for name, share in IDEAS.items()),
]


def parse(argv: list[str]) -> tuple[argparse.Namespace, list[Arm]]:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.testbed", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("scripts", metavar="SCRIPT", type=Path, nargs="*", help="one that ends in train_command(...)")
    parser.add_argument("--sweep", action="store_true", help="give each row its best of four learning rates")
    parser.add_argument("--table", action="store_true", help="add every row of benchmarks/README.md's table")
    parser.add_argument("--seeds", metavar="N", type=int, default=5, help="for each row (default: 5)")
    parser.add_argument("--jobs", metavar="N", type=int, default=2, help="runs at once, of one core each (default: 2)")
    parser.add_argument("--out", metavar="DIR", type=Path, default=Path("runs/testbed"), help="(default: runs/testbed)")
    cut = argv.index("--") if "--" in argv else len(argv)
    (options, extra), flags = parser.parse_known_args(argv[:cut]), tuple(argv[cut + 1 :])
    if extra:
        parser.error(f"{extra[0]} is no flag of the testbed. Scripts come first, and a run's flags come after --")
    if min(options.seeds, options.jobs) < 1:
        parser.error("--seeds and --jobs must be at least 1")
    for script in options.scripts:
        if not script.is_file():
            parser.error(f"there is no file {script}")
    arms = [Arm(" ".join([str(script), *flags]), script.resolve(), flags) for script in dict.fromkeys(options.scripts)]
    if flags and not arms:
        arms = [Arm(" ".join(flags), flags=flags)]
    return options, (TABLE if options.table else [PLAIN]) + arms


def home(arm: Arm, out: Path) -> Path:
    """The table's runs are kept while the code is the same. A user's script may read any file, so it runs anew."""
    name = re.sub(r"\W+", "-", arm.name).strip("-")[-60:]
    if arm not in TABLE:
        return Path(tempfile.mkdtemp(prefix=f"{name}-{time.strftime('%m%d-%H%M')}-", dir=out))
    return out / f"{name}-{CODE}-{version(arm.script)}"


def held_out(trials: list[Trial], split: str, measure: str) -> float:
    return fmean(read_json(trial.folder / "eval.json")["splits"][split]["after"][measure] for trial in trials)


def best_rates(homes: dict[Arm, Path], base: Path, jobs: int) -> dict[Arm, float]:
    """By accuracy on the validation trips."""
    rates = [factor * Routes.learning_rate for factor in SWEEP]
    tried = {arm: [[Trial(arm, rate, seed, homes[arm]) for seed in SWEEP_SEEDS] for rate in rates] for arm in homes}
    run_all([trial for arm in homes for trials in tried[arm] for trial in trials], base, jobs, "sweep")
    table, best = [["on validation, at a rate of", *(f"{rate:g}" for rate in rates)]], {}
    for arm in homes:
        accuracies = [held_out(trials, "validation", "accuracy") for trials in tried[arm]]
        best[arm] = rates[accuracies.index(max(accuracies))]
        table.append([arm.name, *(f"{accuracy:.1%}" for accuracy in accuracies)])
    print(aligned(table), end="\n\n")
    return best


def show(trials: dict[Arm, list[Trial]]) -> None:
    pools = {arm.name: [read_run(trial.folder) for trial in own] for arm, own in trials.items()}
    for name, runs in pools.items():
        if differing(runs):
            raise UserError(f"the runs of {name} differ in more than their seed. Was a file edited? Run it again")
    (header, *rows), (title, *verdicts) = compared(pools, "test")
    table = [[header[0], "rate", "tokens", "seconds", "reward", *header[1:]]]
    for (name, *figures), own in zip(rows, trials.values(), strict=True):
        steps = [line for trial in own for line in read_lines(trial.folder / "metrics.jsonl")]
        tokens, seconds = (sum(line[key] for line in steps) / len(own) for key in ("sampled_tokens", "seconds"))
        reward = held_out(own, "test", "reward")
        table.append([name, f"{own[0].rate:g}", f"{tokens:,.0f}", f"{seconds:.0f}", f"{reward:.3f}", *figures])
    print(title, aligned(table), *verdicts, sep="\n")


def main(argv: list[str]) -> None:
    (options, arms), started = parse(argv), time.monotonic()
    out = options.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    base, homes = base_model(out), {arm: home(arm, out) for arm in arms}
    rates = {arm: float(arm.given("--learning-rate") or arm.share_of_rate * Routes.learning_rate) for arm in arms}
    free = {arm: homes[arm] for arm in arms if not arm.given("--learning-rate")}
    if options.sweep:
        rates |= best_rates(free, base, options.jobs)

    trials = {}
    for arm in arms:
        first = int(arm.given("--seed") or 0)
        trials[arm] = [Trial(arm, rates[arm], seed, homes[arm]) for seed in range(first, first + options.seeds)]
    everything = [trial for own in trials.values() for trial in own]
    run_all(everything[::-1], base, options.jobs, "runs")  # the user's own first, so that a mistake shows at once
    show(trials)
    if len(free) > 1 and not options.sweep:
        print("A row may win or lose only because its steps have another size. --sweep gives each its own rate.")
    print("At this size, a result is a lead for a real model, and no proof.")
    report = write_report([trial.folder for trial in everything], homes[arms[-1]] / "comparison.html")
    say(f"report: {report}\nthis took {(time.monotonic() - started) / 60:.1f} minutes")


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except (UserError, OSError) as error:
        say(f"error: {error}")
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
