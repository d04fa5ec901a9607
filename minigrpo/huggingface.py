"""Finds a Hugging Face checkpoint, and loads it into our `Model`."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .errors import UserError, read_json
from .model import Architecture, Model

GRANITE = "granitemoehybrid"
MODEL_TYPES = (GRANITE, "llama", "qwen2", "qwen3")
# What a model folder holds beside its weights and config.json.
COMPANIONS = ["generation_config.json", "tokenizer*", "chat_template.*", "*_tokens*.json", "vocab.json", "merges.txt"]
# The commit that the results in docs/ were measured on. The hub's latest may differ from it on any day.
REVISIONS = {"ibm-granite/granite-4.0-350m": "bd8a1497065c0d6ba1ef19af6b0d2b14bacf71c2"}


def locate(model: str, revision: str | None = None) -> Path:
    """The folder of a model given by path or by hub name. A hub model's folder is named after its revision."""
    if Path(model).is_dir():
        return Path(model)
    folder = download(model, revision or REVISIONS.get(model), ["config.json", "adapter_config.json"])
    if not (folder / "config.json").exists():
        return folder  # it may hold only adapters, and the caller can say how to merge them
    read_architecture(folder)  # an unsupported model is refused before its weights are downloaded
    return download(model, folder.name, ["model*.safetensors*", *COMPANIONS])


def download(model: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        return Path(snapshot_download(model, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
        cause = " ".join(str(error).split())  # its last line may be the advice to log in
        raise UserError(f"--model {model} is not a folder, and the hub did not provide it: {cause}") from error


def read_architecture(folder: Path) -> Architecture:
    """Read config.json as transformers 4 or 5 wrote it, refusing whatever would change the logits unseen."""
    path = folder / "config.json"
    c = read_json(path)
    kind = c.get("model_type")
    if kind not in MODEL_TYPES:
        raise UserError(f"{path}: model_type {kind!r} is not supported, only {', '.join(MODEL_TYPES)}")
    rope = {key: c[key] for key in ("rope_theta", "partial_rotary_factor") if key in c}
    rope |= c.get("rope_scaling") or c.get("rope_parameters") or {}
    rope["rope_type"] = rope.get("rope_type", rope.get("type"))
    supported: dict[str, list[Any]] = {
        "hidden_act": ["silu", None],
        "rope_type": ["default", "llama3", None],
        "partial_rotary_factor": [1, None],
        "attention_bias": [False, None, kind == "qwen2"],
        "mlp_bias": [False, None],
        "use_sliding_window": [False, None],
        "quantization_config": [None],
        "layer_types": ["attention", "full_attention", None],
    }
    if kind == GRANITE:
        supported |= {"num_local_experts": [0], "position_embedding_type": ["rope"]}
        supported["layer_types"].remove(None)  # its default is Mamba
    for option, allowed in supported.items():
        value = (c | rope).get(option)
        for item in value if isinstance(value, list) else [value]:
            if item not in allowed:
                raise UserError(f"{path}: {option} {item!r} is not supported")

    llama3 = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
    granite = c if kind == GRANITE else {}
    try:
        return Architecture(
            vocabulary=c["vocab_size"],
            width=c["hidden_size"],
            mlp_width=c["shared_intermediate_size" if granite else "intermediate_size"],
            layers=c["num_hidden_layers"],
            heads=c["num_attention_heads"],
            kv_heads=c.get("num_key_value_heads") or c["num_attention_heads"],
            head_width=c.get("head_dim") or (128 if kind == "qwen3" else c["hidden_size"] // c["num_attention_heads"]),
            context=c["max_position_embeddings"],
            norm_eps=c.get("rms_norm_eps", 1e-6),
            rope_theta=rope.get("rope_theta", 10000.0),
            tied_head=c.get("tie_word_embeddings", False),
            rope_scaling=tuple(rope[key] for key in llama3) if rope["rope_type"] == "llama3" else None,
            qkv_bias=kind == "qwen2",
            qk_norm=kind == "qwen3",
            embedding_scale=granite.get("embedding_multiplier", 1.0),
            attention_scale=granite.get("attention_multiplier", 1.0) if granite else None,
            residual_scale=granite.get("residual_multiplier", 1.0),
            logit_divisor=granite.get("logits_scaling", 1.0),
        )
    except KeyError as error:
        raise UserError(f"{path} has no {error}") from error


def stored_parts(name: str, weight: Tensor, arch: Architecture, granite: bool) -> dict[str, Tensor]:
    """One of our weights, as the views that a Hugging Face folder stores under its own names."""
    *path, suffix = name.split(".")
    if path[0] != "blocks":
        stored = {"embedding": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"}[path[0]]
        return {f"{stored}.{suffix}": weight}
    names = {
        "attention_norm": ["input_layernorm"],
        "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        "q_norm": ["self_attn.q_norm"],
        "k_norm": ["self_attn.k_norm"],
        "out": ["self_attn.o_proj"],
        "mlp_norm": ["post_attention_layernorm"],
        "gate_up": ["shared_mlp.input_linear"] if granite else ["mlp.gate_proj", "mlp.up_proj"],
        "down": ["shared_mlp.output_linear" if granite else "mlp.down_proj"],
    }[path[-1]]
    qkv_rows = [heads * arch.head_width for heads in (arch.heads, arch.kv_heads, arch.kv_heads)]
    parts = weight.split(qkv_rows) if path[-1] == "qkv" else weight.chunk(len(names))
    return {f"model.layers.{path[1]}.{stored}.{suffix}": part for stored, part in zip(names, parts, strict=True)}


def stored_weights(weights: dict[str, Tensor], folder: Path) -> dict[str, Tensor]:
    """Our weights as views, under the names that `folder`'s kind of model gives them."""
    arch, granite = read_architecture(folder), read_json(folder / "config.json")["model_type"] == GRANITE
    return {k: v for name, weight in weights.items() for k, v in stored_parts(name, weight, arch, granite).items()}


def read_tensors(files: list[Path], names: Collection[str] | None = None) -> Iterator[tuple[str, Tensor]]:
    """The tensors in these safetensors files, or those of them that are named, one at a time."""
    for path in files:
        try:
            with safe_open(path, "pt") as file:
                found = [name for name in file.keys() if names is None or name in names]  # noqa: SIM118
            for name in found:
                with safe_open(path, "pt") as file:  # what was read stays in memory for as long as the file is open
                    yield name, file.get_tensor(name)
        except (OSError, SafetensorError) as error:
            raise UserError(f"cannot read the weights in {path}: {error}") from error


def read_into(tensors: dict[str, Tensor], files: list[Path]) -> None:
    """Fill each tensor with the one that the files store under its name."""
    missing = set(tensors)
    for name, stored in read_tensors(files, tensors):
        if stored.shape != tensors[name].shape:
            raise UserError(f"{files[0].parent}: the shape of {name} does not fit the model's config.json")
        tensors[name].detach().copy_(stored)
        missing.discard(name)
    if missing:
        raise UserError(f"{files[0].parent} has no weight named {min(missing)}")


def load_model(folder: Path, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32) -> Model:
    arch, files = read_architecture(folder), [folder / "model.safetensors"]
    index = folder / "model.safetensors.index.json"
    if index.exists() and not files[0].exists():  # as in transformers, since an index may outlive its shards
        files = [folder / shard for shard in sorted(set(read_json(index)["weight_map"].values()))]
    if arch.tied_head and has_own_head(files):
        arch = replace(arch, tied_head=False)
    with torch.device("meta"):  # no time is spent on initial values
        model = Model(arch).to(dtype)
    model.to_empty(device=device)
    model.frequencies = model.frequencies.to(device)  # a CUDA graph cannot record a copy from the host
    if arch.tied_head:
        model.head.weight = model.embedding.weight
    read_into(stored_weights({name: weight.detach() for name, weight in model.named_parameters()}, folder), files)
    return model


def has_own_head(files: list[Path]) -> bool:
    """Whether a head is stored that is not the embedding. As in transformers, it is used whatever config.json says."""
    stored = [weight for _, weight in read_tensors(files, ("lm_head.weight", "model.embed_tokens.weight"))]
    return len(stored) == 2 and not torch.equal(*stored)
