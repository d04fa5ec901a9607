"""What another program needs in order to answer as evaluation did, in the files where it looks for that.

Three things can still differ there: a template that shows the date shows today's, a special token's name in a message
becomes that token, and an opening may share a token with the text before it. As the --model of another run, an export
brings only its weights: these additions are taken off its template.
"""

import json

from ..errors import read_json
from ..task import Prompt
from .setup import Setup
from .templates import extended, plain_data

SERVING_FILES = ("chat_template.jinja", "generation_config.json")


def serving_files(setup: Setup) -> dict[str, str]:
    """By name. They hold nothing of any row."""
    texts = chat_template(setup, setup.any_example().messages), json.dumps(generation_config(setup), indent=2)
    return dict(zip(SERVING_FILES, texts, strict=True))


def chat_template(setup: Setup, prompt: Prompt) -> str:
    """The base model's, with the run's arguments, system message and opening. A value's `repr` is Jinja too."""
    c, tokenizer = setup.config, setup.tokenizer
    if isinstance(prompt, str):  # it got no template, so the base model's is switched off
        start = "" if tokenizer.is_raw(prompt) else tokenizer.text(tokenizer.encode(""))
        whole = f"{start!r} + messages[-1]['content'] + {c.answer_opening!r}"
        return extended(tokenizer.template_source, "{% if false %}", "{% endif %}{{ " + whole + " }}")
    arguments = plain_data(c.template_arguments).items()
    first = "".join(f"{{% set {name} = {value!r} %}}" for name, value in arguments if name.isidentifier())
    if c.system:
        system = [{"role": "system", "content": c.system}]
        first += f"{{% set messages = messages if messages[0]['role'] == 'system' else {system!r} + messages %}}"
    opening = tokenizer.thought_end + c.answer_opening
    last = f"{{{{ {opening!r} if add_generation_prompt else '' }}}}" if opening else ""
    return extended(tokenizer.template_source, first, last)


def generation_config(setup: Setup) -> dict[str, object]:
    """Greedy, with none of the base model's sampling settings or penalties, and with all of our stop tokens.

    The stop text is left to the caller: with `stop_strings` here, `generate` raises unless it is given a tokenizer.
    """
    c, base = setup.config, read_json(setup.base / "config.json")
    settings = {key: base[key] for key in ("bos_token_id", "pad_token_id") if base.get(key) is not None}
    settings |= {"do_sample": False, "max_new_tokens": c.max_new_tokens}
    return settings | {"eos_token_id": list(dict.fromkeys(setup.tokenizer.stops))}
