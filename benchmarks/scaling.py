"""How time and memory grow with the job: python -m benchmarks.scaling"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from minigrpo import Config
from minigrpo.backend.device import best_precision, choose_device
from minigrpo.evidence.tables import aligned
from minigrpo.huggingface import locate

from .contenders import Workload, run_minigrpo
from .floor import pass_multiplications
from .speed import alone

ROWS = 100_000


def tenfold(base: Workload) -> str:
    workloads = {
        "base": base,
        "10 x prompts": replace(base, prompts=10 * base.prompts),
        "10 x prompt length": replace(base, prompt_tokens=10 * base.prompt_tokens),
        "10 x completion length": replace(base, new_tokens=10 * base.new_tokens),
    }
    timings = {name: alone(run_minigrpo, workload) for name, workload in workloads.items()}
    table = [["", "step s", "x base", "arithmetic x base", "peak GB"]]
    for name, t in timings.items():
        arithmetic = pass_multiplications(workloads[name]) / pass_multiplications(base)
        values = (t.steps[-1], t.steps[-1] / timings["base"].steps[-1], arithmetic, t.peak_bytes / 1e9)
        table.append([name, *(f"{value:.3g}" for value in values)])
    return aligned(table)


def seconds_to_first_step(model: Path, scratch: Path) -> float:
    """From typing `train.py` on a large SQL data file to the start of step 1, imports and loading included."""
    data, database, metrics = scratch / "rows.jsonl", scratch / "numbers.sql", scratch / "run" / "metrics.jsonl"
    rows = ({"question": f"What is the largest value plus {n}?", "expected_result": [[n + 2]]} for n in range(ROWS))
    data.write_text("\n".join(map(json.dumps, rows)))
    database.write_text("CREATE TABLE numbers (value INTEGER); INSERT INTO numbers VALUES (1), (2);")
    flags = ["--task", "sql", "--model", model, "--data", data, "--db", database, "--out", metrics.parent]
    one_small_step = ["--steps", "1", "--prompts-per-step", "1", "--max-new-tokens", "4", "--eval-examples", "0"]
    started = time.time()
    subprocess.run([sys.executable, "train.py", *map(str, flags), *one_small_step], check=True)
    return metrics.stat().st_mtime - json.loads(metrics.read_text())["seconds"] - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=Config.model)
    model, device = locate(parser.parse_args().model), choose_device(None)
    with tempfile.TemporaryDirectory() as scratch:
        print(f"{ROWS:,} rows: step 1 starts after {seconds_to_first_step(model, Path(scratch)):.1f} s", flush=True)
    base = Workload(model, str(device), best_precision(device), prompts=1, prompt_tokens=96, new_tokens=12, steps=2)
    print(tenfold(base))


if __name__ == "__main__":
    main()
