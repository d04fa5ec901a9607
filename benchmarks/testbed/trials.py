"""Runs the testbed's trials: each is a process of its own, on one core, with the real train.py or a user's script."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from minigrpo import UserError
from minigrpo.errors import say
from minigrpo.evidence.source import short_digest

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
PATHS = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))
# With more threads the figures would depend on their number, and any other load would slow them many times over.
ENVIRONMENT = os.environ | {"PYTHONPATH": PATHS, "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


@dataclass(frozen=True)
class Arm:
    """One row of the table."""

    name: str
    script: Path = ROOT / "train.py"
    flags: tuple[str, ...] = ()
    share_of_rate: float = 1  # of plain GRPO's, unless a sweep or a flag chooses

    def given(self, flag: str) -> str | None:
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument(flag, dest="value")
        return parser.parse_known_args(self.flags)[0].value


@dataclass(frozen=True)
class Trial:
    arm: Arm
    rate: float
    seed: int
    home: Path  # the folder of its arm's trials

    @property
    def folder(self) -> Path:
        return self.home / f"rate-{self.rate:g}-seed-{self.seed}"

    def run(self, base: Path) -> None:
        """Unless it has been run already."""
        if (self.folder / "eval.json").exists():
            return
        shutil.rmtree(self.folder, ignore_errors=True)
        command = [self.arm.script, "--task", HERE / "routes.py", "--model", base, "--device", "cpu"]
        command += ["--precision", "fp32", *self.arm.flags, f"--label={self.arm.name}"]
        command += ["--learning-rate", self.rate, "--seed", self.seed, "--out", self.folder]
        python(f"{self.arm.name}, seed {self.seed},", command)
        if code_version() != CODE:
            shutil.rmtree(self.folder, ignore_errors=True)  # or it would be kept as a run of the earlier code
            raise UserError("minigrpo/ or the testbed was edited while it ran. Run it again")
        if not (self.folder / "eval.json").exists():
            raise UserError(f"{self.arm.name} left no figures. A script must end in `train_command(...)`, and evaluate")
        (self.folder / "checkpoint" / "state.safetensors").unlink()  # most of the folder, and quick to make again


def python(what: str, arguments: list[object], quiet: bool = True) -> None:
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=quiet, text=True, errors="replace")
    if done.returncode:
        said = [line for line in (done.stderr or "").splitlines() if line and "step/s" not in line]
        raise UserError("\n".join([f"{what} failed.", *said[-15:]]))


def version(*files: Path) -> str:
    return short_digest("".join(file.read_text(encoding="utf-8") for file in sorted(files)))[:8]


def code_version() -> str:
    return version(*(ROOT / "minigrpo").rglob("*.py"), *HERE.glob("*.py"))


CODE = code_version()


def base_model(out: Path) -> Path:
    """It is made once."""
    folder = out / f"base-{version(HERE / 'base.py', HERE / 'routes.py')}"
    if not folder.exists():
        say("making the base model, in two supervised stages, which takes about two minutes the first time")
        with tempfile.TemporaryDirectory(dir=out) as draft:
            python("the base model", ["-m", "benchmarks.testbed.base", Path(draft, "base")], quiet=False)
            Path(draft, "base", "model").rename(folder)
    return folder


def run_all(trials: list[Trial], base: Path, jobs: int, what: str) -> None:
    pool = ThreadPoolExecutor(jobs)
    try:
        for _ in tqdm(pool.map(lambda trial: trial.run(base), trials), what, len(trials), unit="run", leave=False):
            pass
    finally:
        pool.shutdown(cancel_futures=True)
