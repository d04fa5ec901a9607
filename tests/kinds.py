"""Tiny models of each supported kind, as transformers makes and loads them."""

import json
import shutil

import torch
import transformers
from tiny import SHAPE, write_tokenizer

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 16, "rope_theta": 500.0}
KINDS = {
    "llama": {"rope_parameters": LLAMA3},
    "qwen2": {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
    "qwen3": {"head_dim": 16},
    "granitemoehybrid": {
        "layer_types": ["attention"] * 2,
        "num_local_experts": 0,
        "shared_intermediate_size": 40,
        "position_embedding_type": "rope",
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.2,
        "residual_multiplier": 0.4,
        "logits_scaling": 2.0,
        "tie_word_embeddings": True,
        "mamba_n_heads": 4,
    },
}


def theirs(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def edited(folder, tmp_path, drop=None, **changes):
    copy = shutil.copytree(folder, tmp_path / "edited")
    config = json.loads((copy / "config.json").read_text()) | changes
    config.pop(drop, None)
    (copy / "config.json").write_text(json.dumps(config))
    return copy


def write_kinds(root):
    """A tiny model of each kind, saved by transformers in shards."""
    for kind, options in KINDS.items():
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(kind, **SHAPE | options)
        )
        for parameter in model.parameters():  # biases start at 0 and norms at 1, which would hide a mix-up
            parameter.data += 0.2 * torch.randn_like(parameter)
        model.save_pretrained(root / kind, max_shard_size="40KB")
        write_tokenizer(root / kind)
    return root
