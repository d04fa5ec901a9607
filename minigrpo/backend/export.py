"""Writes model/ for transformers and adapter/ for PEFT, so that other programs answer as evaluation did.

Three things can still differ there: a template that shows the date shows today's, a special token's name in a message
becomes that token, and an opening may share a token with the text before it. As the --model of another run, an export
brings only its weights: our additions are taken off its template.
"""

from __future__ import annotations

import json
import math
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors.torch
from torch import Tensor

from ..adapters import with_adapters
from ..errors import UserError, read_json
from ..huggingface import COMPANIONS, load_model, read_into, stored_weights
from ..model import Model
from ..templates import ADDED, plain_data
from .files import drafted, writing

if TYPE_CHECKING:
    from .setup import Setup

FILE, CONFIG = "adapter_model.safetensors", "adapter_config.json"
SERVING_FILES = ("chat_template.jinja", "generation_config.json")
MOST_ROUNDING_ERROR = 0.25  # as a share of B A, by their norms; benchmarks/README.md has the figures


def save_file(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str]) -> None:
    """With the permissions of any new file: safetensors alone makes it private to its owner."""
    path.touch()
    mode = path.stat().st_mode
    with writing(path):
        safetensors.torch.save_file(tensors, path, metadata)
    path.chmod(mode)


def public_name(model: str) -> str:
    """A hub name as it is, and of a folder only its own name."""
    return Path(model).name if Path(model).is_absolute() else model


def read_public(path: Path) -> dict[str, Any]:
    """A config, less the paths that transformers notes in it."""
    return {key: value for key, value in read_json(path).items() if not key.endswith(("name_or_path", "_file"))}


def save_model(weights: dict[str, Tensor], source: Path, folder: Path, files: Mapping[str, str] = {}) -> None:
    """Write the weights with `source`'s config and tokenizer, as transformers loads them. `files` replace its own."""
    config = read_public(source / "config.json")
    # This is the type to compute in, whatever type the weights are stored in: fp16 passes can overflow.
    config |= {key: "float32" for key in ("torch_dtype", *config.keys() & {"dtype"})}
    if "head.weight" in weights and config.get("tie_word_embeddings"):
        config["tie_word_embeddings"] = False  # other readers would drop the head
    tokenizer = read_public(path) if (path := source / "tokenizer_config.json").exists() else {}
    # This class takes tokenizer.json as it is. A model's own class may replace the rules that split the text.
    tokenizer["tokenizer_class"] = "PreTrainedTokenizerFast"
    tokenizer["model_input_names"] = ["input_ids", "attention_mask"]  # transformers 4 would add token types
    if template := files.get("chat_template.jinja"):  # Ollama reads it only here
        tokenizer["chat_template"] = template
    texts = {"config.json": json.dumps(config, indent=2), path.name: json.dumps(tokenizer, indent=2), **files}
    with drafted(folder) as draft:
        save_file(stored_weights(weights, source), draft / "model.safetensors", metadata={"format": "pt"})
        for path in {path for pattern in COMPANIONS for path in source.glob(pattern) if path.is_file()}:
            shutil.copyfile(path, draft / path.name)
        for name, text in texts.items():
            (draft / name).write_text(text, encoding="utf-8")


def adapted_layers(adapters: dict[str, Tensor]) -> list[str]:
    return [name.removesuffix(".b") for name in adapters if name.endswith(".b")]


def peft_weights(weights: dict[str, Tensor], source: Path) -> dict[str, Tensor]:
    """The adapters as views, under PEFT's names. Matrices that we fuse, such as q, k and v, share A and split B."""
    result: dict[str, Tensor] = {}
    for layer in adapted_layers(weights):
        for stored, b in stored_weights({f"{layer}.weight": weights[f"{layer}.b"]}, source).items():
            stem = f"base_model.model.{stored.removesuffix('.weight')}"
            result |= {f"{stem}.lora_A.weight": weights[f"{layer}.a"], f"{stem}.lora_B.weight": b}
    return result


def save_adapters(weights: dict[str, Tensor], source: Path, folder: Path, model: str, revision: str | None) -> None:
    """Write a folder that PEFT loads on top of `model`, whose files are in `source`."""
    stored = {name: weight.clone() for name, weight in peft_weights(weights, source).items()}
    rank = min(len(weight) for name, weight in weights.items() if name.endswith(".a"))
    config = {"r": rank, "lora_alpha": rank, "target_modules": sorted({name.split(".")[-3] for name in stored})}
    config |= {"peft_type": "LORA", "task_type": "CAUSAL_LM"}
    config |= {"base_model_name_or_path": public_name(model), "revision": revision}
    with drafted(folder) as draft:
        save_file(stored, draft / FILE, metadata={"format": "pt"})
        (draft / CONFIG).write_text(json.dumps(config, indent=2))


def load_adapters(base: Model, source: Path, folder: Path) -> Model:
    """`base` with the adapters of `save_adapters`."""
    model = with_adapters(base, read_json(folder / CONFIG)["r"]).requires_grad_(False)
    read_into(peft_weights(dict(model.named_parameters()), source), [folder / FILE])
    return model.to(base.head.weight.dtype)


def refuse_adapters(folder: Path) -> None:
    """As --model, a folder's adapters would be ignored, and a run would start from the base without them."""
    if (folder / CONFIG).exists():
        raise UserError(
            f"{folder} holds adapters ({CONFIG}), and --model takes whole weights. For a minigrpo run, give its model/."
            " Else merge them with peft.AutoPeftModelForCausalLM.from_pretrained(FOLDER).merge_and_unload()"
            ".save_pretrained(NEW), and save the tokenizer in NEW too"
        )


def merged(adapters: dict[str, Tensor], source: Path) -> dict[str, Tensor]:
    """The weights of an ordinary model, with W + B A for each W."""
    weights = {name: weight.detach() for name, weight in load_model(source).named_parameters()}
    for layer in adapted_layers(adapters):
        weights[f"{layer}.weight"].addmm_(adapters[f"{layer}.b"].cpu(), adapters[f"{layer}.a"].cpu())
    return weights


def in_fp16_if_safe(weights: dict[str, Tensor], adapters: dict[str, Tensor]) -> dict[str, Tensor]:
    """Merged weights in half the space, unless the error of rounding them is large beside B A."""
    layers = adapted_layers(adapters)
    change = math.hypot(*((adapters[f"{layer}.b"] @ adapters[f"{layer}.a"]).norm().item() for layer in layers))
    parts = (part for weight in weights.values() for part in weight.split(1024))  # whole, they would take more memory
    error = math.hypot(*((part.half() - part).norm().item() for part in parts))
    if error <= MOST_ROUNDING_ERROR * change:
        for name in weights:  # one at a time, to take no more memory
            weights[name] = weights[name].half()
    return weights


def serving_files(setup: Setup) -> dict[str, str]:
    """The chat template, and settings for greedy decoding with all our stop tokens. They hold nothing of any row.

    The stop text is left to the caller: with `stop_strings` here, `generate` raises unless it is given a tokenizer.
    """
    base = read_json(setup.base / "config.json")
    generation = {key: base[key] for key in ("bos_token_id", "pad_token_id") if base.get(key) is not None}
    generation |= {"do_sample": False, "max_new_tokens": setup.config.max_new_tokens}
    generation["eos_token_id"] = list(dict.fromkeys(setup.tokenizer.stops))
    return dict(zip(SERVING_FILES, (chat_template(setup), json.dumps(generation, indent=2)), strict=True))


def chat_template(setup: Setup) -> str:
    """The base model's, with the run's arguments, system message and opening. A value's `repr` is Jinja too."""
    c, tokenizer, prompt = setup.config, setup.tokenizer, setup.any_example().messages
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


def extended(template: str, first: str, last: str) -> str:
    """The template between two pieces of Jinja, each of one line. `original` takes them off again."""
    if not first + last:
        return template
    template = template.removesuffix("\n")  # Jinja drops a line break only at the very end
    return f"{ADDED}{first}\n{template}{ADDED}{last}\n"
