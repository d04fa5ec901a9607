"""A checkpoint with the default model's shape and random weights, for a machine that has no hub."""

import string
from pathlib import Path

import tokenizers
from transformers import AutoModelForCausalLM, GraniteMoeHybridConfig, PreTrainedTokenizerFast

VOCABULARY, LAYERS = 100_352, 28


def write_random_model(folder: Path) -> Path:
    words = ["<end>", *string.ascii_lowercase]
    words += [f"w{n}" for n in range(len(words), VOCABULARY)]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<end>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", pad_token="<end>").save_pretrained(folder)
    config = GraniteMoeHybridConfig(
        vocab_size=VOCABULARY,
        hidden_size=1024,
        shared_intermediate_size=2048,
        num_hidden_layers=LAYERS,
        layer_types=["attention"] * LAYERS,
        num_attention_heads=16,
        num_key_value_heads=4,
        num_local_experts=0,
        num_experts_per_tok=0,
        position_embedding_type="rope",
        tie_word_embeddings=True,
        eos_token_id=0,
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder
