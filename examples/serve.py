"""Label tickets with a trained model: check each answer as the reward did, and retry until one is valid.

echo "I was charged twice" | python -m examples.serve RUN_DIR
"""

import sys
from collections.abc import Callable
from pathlib import Path

from minigrpo import Config, load_task
from minigrpo.config import read_settings
from minigrpo.run.prepare import prepare
from minigrpo.task.data import make_row

TEMPERATURES = (0.0, 0.7, 1.0)  # a second greedy try would repeat the first


def labeller(run: Path) -> Callable[[str], str | None]:
    """A function from a ticket to valid JSON, or to None when every try fails."""
    settings = read_settings(run / "config.yaml")
    settings.update(device=None, precision=None)  # this machine's best, not the run's
    if not settings.get("lora_rank"):  # only adapters need the base model
        settings["model"] = run / "model"
    config = Config(**settings)
    setup = prepare(config, load_task(config), {})
    model = setup.load_trained(run / "model")

    def label(ticket: str) -> str | None:
        examples = setup.task.examples([make_row({"ticket": ticket}, "the ticket")])
        prompt = setup.encode(examples[0])
        for attempt, temperature in enumerate(TEMPERATURES if len(prompt) <= config.max_prompt_tokens else ()):
            sampler = setup.sampler(model, temperature)
            [[score]] = setup.score(examples, sampler([prompt], 1, [attempt]))
            if score.metrics["schema_valid_rate"]:
                return score.answer
        return None

    return label


if __name__ == "__main__":
    label = labeller(Path(sys.argv[1]))
    for line in filter(str.strip, sys.stdin):
        print(label(line) or "null", flush=True)
