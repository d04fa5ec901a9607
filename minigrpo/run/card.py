"""model/README.md: what whoever gets the model needs to know. card.md is its template."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path

import jinja2

from ..backend.files import write_atomically
from ..backend.huggingface import REVISIONS
from ..backend.setup import Setup
from ..errors import UserError, read_json, read_text
from ..evidence.tables import headline, sections
from ..task import Task


def signed(text: str) -> str:
    return f"{text}<!-- {hashlib.sha256(text.encode()).hexdigest()[:12]} -->\n"


def own_text(run: Path) -> str | None:
    """The card, less its last line. One that the user wrote or edited no longer fits that line, and is left alone."""
    path = run / "model" / "README.md"
    card = path.read_text(encoding="utf-8", errors="replace") if path.exists() else signed("")
    text = card.rpartition("<!-- ")[0]
    return text if card == signed(text) and path.parent.is_dir() else None


def update_figures(run: Path) -> None:
    """Make the card say what eval.json does."""
    if text := own_text(run):
        results = sections(read_json(run / "eval.json")) if (run / "eval.json").exists() else {}
        figures = "\n".join(f"- {headline(name, split)}" for name, split in results.items())
        section = f"## Held-out figures\n\n{figures or 'The run has not been evaluated since it last saved.'}\n\n"
        text = re.sub(r"(?s)## Held-out figures\n.*?(?=## How to ask)", lambda _: section, text, count=1)
        write_atomically(run / "model" / "README.md", signed(text))


def write_card(setup: Setup, run: Path) -> None:
    if own_text(run) is None:
        return
    c = setup.config
    example = setup.splits["train"][0]
    if type(setup.task).asked is not Task.asked:  # another task may not expect a made-up row
        with suppress(UserError):  # it needs more than a question, such as which database
            example = setup.asked("YOUR QUESTION")
    prompt = setup.tokenizer.decode(setup.encode(example))
    text = jinja2.Template(read_text(Path(__file__).with_suffix(".md")), trim_blocks=True).render(
        c=c,
        model=Path(c.model).name if Path(c.model).is_absolute() else c.model,
        licence=licence(setup),
        task=Path(c.task).stem if c.task else ", ".join(Path(f).name for f in c.reward.get("functions", ["a task"])),
        has_database="db_id" in setup.task.other_columns,
        fence="`" * max(3, 1 + max(map(len, re.findall("`+", prompt)), default=0)),
        prompt=prompt,
    )
    write_atomically(run / "model" / "README.md", signed(text + "\n"))
    update_figures(run)


def licence(setup: Setup) -> str:
    """As the base model's own card names it."""
    card = setup.base / "README.md"
    named = re.search(r"(?m)^license: *['\"]?([\w.-]+)", card.read_text(errors="replace")) if card.exists() else None
    return named[1] if named else "apache-2.0" if setup.config.model in REVISIONS else "unknown"
