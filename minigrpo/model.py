"""One decoder for Granite, Llama, Qwen2 and Qwen3. The caller's positions and mask decide what a sequence is."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

# Not cuDNN's, which plans anew for each shape, and with a mask can give NaN gradients (pytorch#196678).
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
BLOCK = 192  # tokens; see `attend`


@dataclass(frozen=True)
class Architecture:
    """A Llama, and the few values by which the other three differ from it."""

    vocabulary: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_width: int
    context: int
    norm_eps: float
    rope_theta: float
    tied_head: bool
    # Llama 3: factor, low and high frequency factors, original context
    rope_scaling: tuple[float, float, float, float] | None = None
    qkv_bias: bool = False  # Qwen2
    qk_norm: bool = False  # Qwen3
    # Granite
    embedding_scale: float = 1.0
    attention_scale: float | None = None  # None is 1/sqrt(head_width)
    residual_scale: float = 1.0
    logit_divisor: float = 1.0


@dataclass(frozen=True)
class Cache:
    """Keys and values of earlier tokens, and the slots that this forward pass writes."""

    entries: Tensor  # [layers, 2, rows, kv_heads, slots, head_width]
    slots: Tensor  # [tokens], where the new tokens go
    layer: int = 0

    def extend(self, keys: Tensor, values: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """Store one layer's new keys and values, and return those in the first `length` slots."""
        layer = torch.full_like(self.slots, self.layer)  # torch.compile would copy a view, such as entries[3], whole
        self.entries[layer, :, :, :, self.slots] = torch.stack([keys, values]).movedim(3, 0)
        return self.entries[self.layer, 0, :, :, :length], self.entries[self.layer, 1, :, :, :length]


def rope_frequencies(arch: Architecture) -> Tensor:
    """Radians per position for each pair of channels. Llama 3 slows the slow ones down by `factor`."""
    frequencies = 1.0 / arch.rope_theta ** (torch.arange(0, arch.head_width, 2, device="cpu") / arch.head_width)
    if arch.rope_scaling is None:
        return frequencies
    factor, low, high, original_context = arch.rope_scaling
    turns = original_context * frequencies / (2 * math.pi)
    return torch.lerp(frequencies / factor, frequencies, ((turns - low) / (high - low)).clamp(0, 1))


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each pair (a, b) of channels i and i + head_width/2 to (a cos - b sin, b cos + a sin)."""
    a, b = x.chunk(2, dim=-1)
    return torch.addcmul(x * cos, torch.cat([b, a], dim=-1), sin)  # the first half of `sin` is negated


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float | None) -> Tensor:
    """softmax(q k^T * scale + bias) v.

    A CPU computes masked scores too. So it takes the tokens in blocks, each without the slots of later tokens.
    """
    tokens, sharers = q.shape[2:4]
    with sdpa_kernel(KERNELS):
        if tokens <= BLOCK or not q.is_cpu:
            return F.scaled_dot_product_attention(q.flatten(2, 3), k, v, attn_mask=bias, scale=scale)
    seen, results = k.shape[2] - tokens, []
    for block, terms in zip(q.split(BLOCK, dim=2), bias.split(BLOCK * sharers, dim=2), strict=True):
        seen += block.shape[2]
        results.append(attend(block, k[:, :, :seen], v[:, :, :seen], terms[..., :seen], scale))
    return torch.cat(results, dim=2)


class Attention(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.arch = arch
        self.qkv = nn.Linear(arch.width, (arch.heads + 2 * arch.kv_heads) * arch.head_width, bias=arch.qkv_bias)
        self.out = nn.Linear(arch.heads * arch.head_width, arch.width, bias=False)
        self.q_norm = nn.RMSNorm(arch.head_width, arch.norm_eps) if arch.qk_norm else nn.Identity()
        self.k_norm = nn.RMSNorm(arch.head_width, arch.norm_eps) if arch.qk_norm else nn.Identity()

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, bias: Tensor, cache: Cache | None) -> Tensor:
        arch, tokens = self.arch, x.shape[1]
        qkv = self.qkv(x).unflatten(2, (-1, arch.head_width)).transpose(1, 2)
        q, k, v = qkv.split([arch.heads, arch.kv_heads, arch.kv_heads], dim=1)  # [rows, heads, tokens, head_width]
        q = rotate(self.q_norm(q), cos, sin)
        k = rotate(self.k_norm(k), cos, sin)
        if cache is not None:
            k, v = cache.extend(k, v, length=bias.shape[-1])
        # The heads that share a key head are stacked as more queries of one head, so no key is copied or read twice.
        q = q.unflatten(1, (arch.kv_heads, -1)).transpose(2, 3)  # [rows, kv_heads, tokens, sharers, head_width]
        y = attend(q, k, v, bias, arch.attention_scale).unflatten(2, (tokens, -1))
        return self.out(y.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.residual_scale = arch.residual_scale
        self.attention_norm = nn.RMSNorm(arch.width, arch.norm_eps)
        self.attention = Attention(arch)
        self.mlp_norm = nn.RMSNorm(arch.width, arch.norm_eps)
        self.gate_up = nn.Linear(arch.width, 2 * arch.mlp_width, bias=False)
        self.down = nn.Linear(arch.mlp_width, arch.width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, bias: Tensor, cache: Cache | None) -> Tensor:
        x = x.add(self.attention(self.attention_norm(x), cos, sin, bias, cache), alpha=self.residual_scale)
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, dim=-1)
        return x.add(self.down(F.silu(gate) * up), alpha=self.residual_scale)


class Model(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.arch = arch
        self.embedding = nn.Embedding(arch.vocabulary, arch.width)
        self.blocks = nn.ModuleList(Block(arch) for _ in range(arch.layers))
        self.norm = nn.RMSNorm(arch.width, arch.norm_eps)
        self.head = nn.Linear(arch.width, arch.vocabulary, bias=False)
        if arch.tied_head:
            self.head.weight = self.embedding.weight
        self.frequencies = rope_frequencies(arch)  # not a buffer: a cast to bf16 would ruin them

    @property
    def device(self) -> torch.device:
        return self.head.weight.device

    def forward(self, tokens: Tensor, positions: Tensor, mask: Tensor, cache: Cache | None = None) -> Tensor:
        """Hidden states [rows, tokens, width] of `tokens` at `positions`, both [rows, tokens] or broadcast to it.

        `mask` [rows, tokens, slots] is true where a token may look, which is never at a later token.
        Without a cache the slots are the tokens.
        """
        x = self.embedding(tokens) * self.arch.embedding_scale
        angles = positions[:, None, :, None] * self.frequencies.to(x.device)  # [rows, 1, tokens, head_width/2]
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        cos, sin = torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)  # as `rotate` takes them
        bias = torch.where(mask, 0.0, -math.inf).to(x.dtype)  # the mask, as a term of the attention scores
        sharers = self.arch.heads // self.arch.kv_heads
        bias = bias[:, None].repeat_interleave(sharers, dim=2)  # [rows, 1, tokens * sharers, slots], as in Attention
        for layer, block in enumerate(self.blocks):
            x = block(x, cos, sin, bias, Cache(cache.entries, cache.slots, layer) if cache else None)
        return self.norm(x)

    def logits(self, hidden: Tensor, temperature: float = 1.0) -> Tensor:
        """fp32 logits [..., vocabulary]. Separate from `forward`, so that callers pay only for the tokens they need."""
        return self.head(hidden).float().div_(self.arch.logit_divisor * temperature)

    def empty_cache(self, rows: int, slots: int) -> Tensor:
        """Entries for a `Cache`. Zeros, because a masked slot is still multiplied, and 0 * NaN is NaN."""
        arch = self.arch
        return self.head.weight.new_zeros(arch.layers, 2, rows, arch.kv_heads, slots, arch.head_width)
