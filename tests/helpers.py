"""What several test modules use."""

import json
import subprocess
import sys
from pathlib import Path

import yaml

ROOT = Path(__file__).parent.parent
CASES = ROOT / "tests" / "cases"
TOY = str(ROOT / "tests" / "toy.py")


def lines(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def write_config(path, config):
    """A YAML file of the settings that were given, as a user would type it."""
    path.write_text(yaml.safe_dump(vars(config)))
    return path


def recorded(run):
    return yaml.safe_load((run / "config.yaml").read_text())


def outcome(folder):
    """All that a run produced, but for its times."""
    from safetensors.numpy import load_file

    metrics = [{k: v for k, v in line.items() if "seconds" not in k} for line in lines(folder / "metrics.jsonl")]
    weights = {name: weight.tolist() for name, weight in load_file(folder / "model" / "model.safetensors").items()}
    return metrics, lines(folder / "samples.jsonl"), weights


def python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def torchrun(*arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", *map(str, arguments)]
    subprocess.run(command, check=True, cwd=ROOT / "tests", timeout=200)
