"""model/README.md: what whoever gets the model needs to know, and nothing of any row. card.md is its template."""

import hashlib
import json
import re
import shlex
from pathlib import Path
from typing import Any

import jinja2

from ..backend.export import public_name
from ..backend.files import write_atomically
from ..backend.setup import Setup
from ..errors import read_json, read_text
from ..evidence.record import Record
from ..evidence.tables import headline, sections
from ..huggingface import REVISIONS
from ..task import Example
from ..task.loader import with_system


def signed(text: str) -> str:
    return f"{text}<!-- {hashlib.sha256(text.encode()).hexdigest()[:12]} -->\n"


def write_card(record: Record, folder: Path) -> None:
    """Write it from the run's record and eval.json. A card that the user edited fails its checksum, and stays."""
    path, results = folder / "model" / "README.md", folder / "eval.json"
    card = path.read_text(encoding="utf-8", errors="replace") if path.exists() else signed("")
    if not path.parent.is_dir() or card != signed(card.rpartition("<!-- ")[0]):
        return
    splits = sections(read_json(results)) if results.exists() else {}
    if record.card:
        figures = [headline(name, split, public=True) for name, split in splits.items()]
        template = jinja2.Template(read_text(Path(__file__).with_suffix(".md")), trim_blocks=True)
        write_atomically(path, signed(template.render(record.card, figures=figures) + "\n"))
    elif not splits:  # an earlier release's card cannot be written again, and its figures are for other weights
        path.unlink(missing_ok=True)


def card_facts(setup: Setup) -> dict[str, Any]:
    c = setup.config
    form = setup.task.card_prompt(setup.any_example())
    prompt = setup.tokenizer.text(setup.encode(with_system([Example(form)], c)[0]))
    messages = [{"role": "user", "content": form}] if isinstance(form, str) else form
    messages = [message for message in messages if c.system is None or message["role"] != "system"]
    request = {"model": "MODEL_DIR", "messages": messages, "temperature": 0, "max_tokens": c.max_new_tokens}  # vLLM's
    if c.stop_text:
        request |= {"stop": [c.stop_text], "include_stop_str_in_output": True}
    if is_continued := messages[-1]["role"] == "assistant":  # the template adds no opening then
        messages[-1] = {"role": "assistant", "content": messages[-1]["content"] + c.answer_opening}
        request |= {"continue_final_message": True, "add_generation_prompt": False}
    return {
        "c": {key: getattr(c, key) for key in ("revision", "warm_start", "algorithm", "stop_text", "answer_opening")},
        "model": public_name(c.model),
        "licence": "apache-2.0" if c.model in REVISIONS else None,
        "task": Path(c.task).stem if c.task else ", ".join(Path(f).name for f in c.reward.get("functions", ["a task"])),
        "has_database": "db_id" in setup.task.other_columns,
        "has_tools": any(example.tools for examples in setup.splits.values() for example in examples),
        "fence": "`" * max(3, 1 + max(map(len, re.findall("`+", prompt)), default=0)),
        "ending": "continue_final_message" if is_continued else "add_generation_prompt",
        "messages": repr(messages),
        "prompt": prompt,
        # After full fine-tuning, an evaluation in bf16 rounds the weights as vLLM would. Adapters are evaluated
        # unmerged, and merged weights in bf16 would lose their small changes.
        "dtype": "bfloat16" if c.precision == "bf16" and not c.lora_rank else "float32",
        "request": shlex.quote(json.dumps(request)),
    }
