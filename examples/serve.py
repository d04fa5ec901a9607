"""Label tickets with a trained model. Each answer is checked, and is null if no try is valid.

echo "I was charged twice" | python -m examples.serve RUN_DIR
"""

import sys
from collections.abc import Callable
from pathlib import Path

import minigrpo


def labeller(run: Path) -> Callable[[str], str | None]:
    model = minigrpo.load(run)
    return lambda ticket: model.ask(ticket).answer


if __name__ == "__main__":
    label = labeller(Path(sys.argv[1]))
    with open(sys.stdin.fileno(), encoding="utf-8-sig") as tickets:  # Windows would read them in its code page
        for line in filter(str.strip, tickets):
            print(label(line) or "null", flush=True)
