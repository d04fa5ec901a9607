"""Which rows a run was trained on, so that none of them passes for a held-out row."""

import hashlib
from pathlib import Path

from ..backend.files import read_lines
from ..errors import read_json


def fingerprint(prompt: str) -> str:
    """The same whatever the letter case and spacing."""
    return hashlib.sha256(" ".join(prompt.casefold().split()).encode(errors="replace")).hexdigest()[:16]


def training_prompts(run: Path) -> set[str]:
    """The fingerprints that the run recorded; or, where it has none, those of the prompts that it sampled."""
    inputs = run / "checkpoint" / "inputs.json"
    if inputs.exists() and (recorded := read_json(inputs).get("prompts")):
        return set(recorded)
    logs = (run / "samples.jsonl", run / "warm" / "samples.jsonl")
    return {fingerprint(line["prompt"]) for log in logs for line in read_lines(log)}
