"""Low-rank adapters (LoRA): a matrix W stays frozen, and the model learns W + B A through two thin ones.

An adapted model shares every frozen weight with its base. So the base is the KL's reference, and takes no memory.
"""

import json
import math
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import UserError, read_json
from ..model import Model
from .files import drafted
from .huggingface import load_model, public_name, read_tensors, save_file, stored_weights
from .products import Matrix, with_matrices

FILE, CONFIG = "adapter_model.safetensors", "adapter_config.json"
MOST_ROUNDING_ERROR = 0.25  # as a share of B A, by their norms; benchmarks/README.md has the figures


class Adapter(nn.Module):
    def __init__(self, frozen: Matrix, rank: int, generator: torch.Generator, trains_a: bool) -> None:
        super().__init__()
        self.frozen = frozen
        outputs, inputs = frozen.weight.shape
        a = torch.empty(rank, inputs).uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator)
        self.a = nn.Parameter(a.to(frozen.weight.device), requires_grad=trains_a)
        self.b = nn.Parameter(self.a.new_zeros(outputs, rank))  # so that training starts at the base model

    def forward(self, x: Tensor) -> Tensor:
        if x.device.type != "cuda":
            return self.frozen(x) + F.linear(F.linear(x, self.a), self.b)
        rows = x.flatten(0, -2)  # `addmm_` takes matrices, and saves a kernel launch by adding as it multiplies
        return self.frozen(rows).addmm_(F.linear(rows, self.a), self.b.T).unflatten(0, x.shape[:-1])


def adapted(base: Model, rank: int, seed: int = 0, trains_a: bool = True) -> Model:
    """A second model on `base`'s own weights, with an fp32 adapter on every matrix but the head."""
    generator = torch.Generator().manual_seed(seed)  # every process draws the same A
    return with_matrices(base, lambda layer: layer if layer is base.head else Adapter(layer, rank, generator, trains_a))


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
    model = adapted(base, read_json(folder / CONFIG)["r"]).requires_grad_(False)
    unfilled = peft_weights(dict(model.named_parameters()), source)
    for name, weight in read_tensors(folder / FILE, list(unfilled)):
        unfilled.pop(name).copy_(weight)
    if unfilled:
        raise UserError(f"{folder} has no weight named {min(unfilled)}")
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
