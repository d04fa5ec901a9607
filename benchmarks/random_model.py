"""A checkpoint with the default model's shape and random weights, for a machine that has no hub."""

import json
import string
from pathlib import Path

import tokenizers
import torch

from minigrpo.backend.export import save_model
from minigrpo.huggingface import read_architecture
from minigrpo.model import Model

VOCABULARY, LAYERS = 100_352, 28
CONFIG = {
    "model_type": "granitemoehybrid",
    "architectures": ["GraniteMoeHybridForCausalLM"],
    "vocab_size": VOCABULARY,
    "hidden_size": 1024,
    "shared_intermediate_size": 2048,
    "num_hidden_layers": LAYERS,
    "layer_types": ["attention"] * LAYERS,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "position_embedding_type": "rope",
    "max_position_embeddings": 32_768,
    "tie_word_embeddings": True,
    "eos_token_id": 0,
}


def write_tokenizer(folder: Path, words: list[str]) -> None:
    """One token for each word, of which "<end>" stops a completion."""
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<end>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.save(str(folder / "tokenizer.json"))
    named = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>", "pad_token": "<end>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(named))


def write_random_model(folder: Path, **shape: int) -> Path:
    config = CONFIG | shape
    words = ["<end>", *string.ascii_lowercase]
    write_tokenizer(folder, words + [f"w{n}" for n in range(len(words), shape.get("vocab_size", VOCABULARY))])
    (folder / "config.json").write_text(json.dumps(config))
    weights = {name: weight.detach() for name, weight in Model(read_architecture(folder)).named_parameters()}
    torch.nn.init.normal_(weights["embedding.weight"], std=0.02)
    save_model(weights, folder, folder / "random")
    return folder / "random"
