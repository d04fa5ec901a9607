"""A tiny random checkpoint with a byte-level tokenizer. `python tests/tiny.py FOLDER` writes one."""

import json
import sys
from pathlib import Path

import torch

from minigrpo.backend.export import save_model
from minigrpo.huggingface import read_architecture
from minigrpo.model import Model

SPECIAL = ["<s>", "</s>", "<|turn|>", "<|end|>", "<schema>"]
BOS, EOS, TURN, END, SCHEMA = range(256, 261)
VOCABULARY = 272  # more rows than the tokenizer has tokens, as in Qwen
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant{{ ' now' if enable_thinking is false }}\n{% endif %}"
)
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}


def write_tokenizer(folder, template=TEMPLATE):
    """A byte's id is its value. Like Llama's, this tokenizer adds a start token, and so does its template."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    vocabulary = {chr(byte): byte for byte in visible} | {chr(256 + n): byte for n, byte in enumerate(hidden)}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    single = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": 256 + n, "content": text, **flags} for n, text in enumerate(SPECIAL)],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}},
        },
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"pad_token": "</s>"}))
    (folder / "chat_template.jinja").write_text(template)
    return folder


def write_model(folder, seed=0, **settings):
    source = write_tokenizer(folder.with_name(f"{folder.name}-source"))
    (source / "config.json").write_text(
        json.dumps(SHAPE | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]} | settings)
    )
    torch.manual_seed(seed)
    save_model(dict(Model(read_architecture(source)).requires_grad_(False).named_parameters()), source, folder)
    return folder


if __name__ == "__main__":
    write_model(Path(sys.argv[1]))
