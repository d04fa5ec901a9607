"""model/README.md: what whoever gets the model needs to know, and nothing of any row. card.md is its template."""

import hashlib
import json
import re
import shlex
from pathlib import Path

import jinja2

from ..backend.files import write_atomically
from ..backend.huggingface import REVISIONS, public_name
from ..backend.setup import Setup
from ..config import Config
from ..errors import read_json, read_text
from ..evidence.tables import headline, sections
from ..task import Example
from ..task.loader import with_system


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
        figures = "\n".join(f"- {headline(name, split, public=True)}" for name, split in results.items())
        section = f"## Held-out figures\n\n{figures or 'The run has not been evaluated since it last saved.'}\n\n"
        text = re.sub(r"(?s)## Held-out figures\n.*?(?=## How to ask)", lambda _: section, text, count=1)
        write_atomically(run / "model" / "README.md", signed(text))


def write_card(setup: Setup, run: Path) -> None:
    if own_text(run) is None:
        return
    c = setup.config
    form = setup.task.card_prompt(setup.any_example())
    (example,) = with_system([Example(form)], c)
    prompt = setup.tokenizer.text(setup.encode(example))
    messages = [{"role": "user", "content": form}] if isinstance(form, str) else form
    messages = [message for message in messages if c.system is None or message["role"] != "system"]
    if is_continued := c.continue_chats and messages[-1]["role"] == "assistant":  # the template adds nothing then
        messages[-1] = {"role": "assistant", "content": messages[-1]["content"] + c.answer_opening}
    text = jinja2.Template(read_text(Path(__file__).with_suffix(".md")), trim_blocks=True).render(
        c=c,
        model=public_name(c.model),
        licence=licence(setup),
        task=Path(c.task).stem if c.task else ", ".join(Path(f).name for f in c.reward.get("functions", ["a task"])),
        has_database="db_id" in setup.task.other_columns,
        fence="`" * max(3, 1 + max(map(len, re.findall("`+", prompt)), default=0)),
        has_tools=any(example.tools for examples in setup.splits.values() for example in examples),
        ending="continue_final_message" if is_continued else "add_generation_prompt",
        messages=repr(messages),
        prompt=prompt,
        # After full fine-tuning, an evaluation in bf16 rounds the weights as vLLM would. Adapters are evaluated
        # unmerged, and merged weights in bf16 would lose their small changes.
        dtype="bfloat16" if c.precision == "bf16" and not c.lora_rank else "float32",
        request=shlex.quote(json.dumps(vllm_request(c, messages, is_continued))),
    )
    write_atomically(run / "model" / "README.md", signed(text + "\n"))
    update_figures(run)


def vllm_request(config: Config, messages: list[dict[str, str]], is_continued: bool) -> dict[str, object]:
    request = {"model": "MODEL_DIR", "messages": messages, "temperature": 0, "max_tokens": config.max_new_tokens}
    if config.stop_text:
        request |= {"stop": [config.stop_text], "include_stop_str_in_output": True}
    if is_continued:
        request |= {"continue_final_message": True, "add_generation_prompt": False}
    return request


def licence(setup: Setup) -> str:
    """As the base model's own card names it."""
    card = setup.base / "README.md"
    text = card.read_text(encoding="utf-8", errors="replace") if card.exists() else ""
    named = re.search(r"(?m)^license: *['\"]?([\w.-]+)", text)
    return named[1] if named else "apache-2.0" if setup.config.model in REVISIONS else "unknown"
