"""model/README.md: what whoever gets the model needs to know."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path

from ..backend.files import write_atomically
from ..backend.huggingface import REVISIONS
from ..backend.setup import Setup
from ..errors import UserError, read_json
from ..evidence.tables import headline, sections
from ..task import Task
from ..task.loader import with_system

CARD = """---
base_model: {model}
license: {licence}
tags: [minigrpo, grpo]
---

# {name}, trained on {task}

The base model is `{model}`{revision}, and its licence ({licence}) holds for this one too.
minigrpo trained it with {recipe}.

## Held-out figures

{figures}

## How to ask

RUN_DIR is the folder above this one.{database}

```sh
python eval.py RUN_DIR --ask "YOUR QUESTION"
```

From another program, give the model a prompt in exactly this form, and decode greedily{stop}.{precision}

{fence}
{prompt}
{fence}
"""


def signed(text: str) -> str:
    return f"{text}<!-- {hashlib.sha256(text.encode()).hexdigest()[:12]} -->\n"


def write_card(setup: Setup, run: Path) -> None:
    """A card that the user wrote or edited no longer fits its last line, and is left alone."""
    path, c = run / "model" / "README.md", setup.config
    old = path.read_text(encoding="utf-8", errors="replace") if path.exists() else signed("")
    if old != signed(old.rpartition("<!-- ")[0]) or not path.parent.is_dir():
        return
    results = sections(read_json(run / "eval.json")) if (run / "eval.json").exists() else {}
    example = setup.splits["train"][0]
    if type(setup.task).asked is not Task.asked:  # another task may not expect a made-up row
        with suppress(UserError):  # it needs more than a question, such as which database
            example = with_system([setup.task.asked("YOUR QUESTION")], c)[0]
    prompt = setup.tokenizer.decode(setup.encode(example))
    stages = [f"{c.warm_start} supervised steps"] * bool(c.warm_start) + [f"{c.algorithm}, set to {c.steps} steps"]
    text = CARD.format(
        model=Path(c.model).name if Path(c.model).is_absolute() else c.model,
        name=Path(c.model).name,
        revision=f" at revision {c.revision}" * bool(c.revision),
        licence=licence(setup),
        task=Path(c.task).stem if c.task else ", ".join(Path(f).name for f in c.reward.get("functions", ["a task"])),
        recipe=", then ".join(stages),
        figures="\n".join(f"- {headline(*section)}" for section in results.items()) or "It has not been evaluated.",
        database=" `--db FILE` names the database to ask about." * ("db_id" in setup.task.other_columns),
        stop=f" until it writes `` {c.stop_text!r} ``" * bool(c.stop_text),
        precision=" Keep it in fp32: rounding loses part of what the adapters learnt." * bool(c.lora_rank),
        fence="`" * max(3, 1 + max(map(len, re.findall("`+", prompt)), default=0)),
        prompt=prompt,
    )
    write_atomically(path, signed(text))


def licence(setup: Setup) -> str:
    """As the base model's own card names it."""
    card = setup.base / "README.md"
    named = re.search(r"(?m)^license: *['\"]?([\w.-]+)", card.read_text(errors="replace")) if card.exists() else None
    return named[1] if named else "apache-2.0" if setup.config.model in REVISIONS else "unknown"
