"""One decoder for Granite, Llama, Qwen2 and Qwen3. It takes the positions and masks that batch.py builds."""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

# cuDNN's attention is left out: it plans anew for each shape, and with a mask can give NaN gradients (pytorch#196678).
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
QUERY_BLOCK = 192  # tokens; see `attend`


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
    rope_scaling: tuple[float, float, float, float] | None = None  # Llama 3; see `rope_frequencies`
    qkv_bias: bool = False  # Qwen2
    qk_norm: bool = False  # Qwen3
    # Granite has the last four.
    embedding_scale: float = 1.0
    attention_scale: float | None = None  # None is 1/sqrt(head_width)
    residual_scale: float = 1.0
    logit_divisor: float = 1.0


@dataclass(frozen=True)
class Cache:
    """The KV cache, and where this forward pass writes in it."""

    entries: Tensor  # [rows, layers, 2, kv_heads, slots, head_width]
    slots: Tensor  # [tokens], the index of each new token's slot
    # [rows, tokens]. If it is given, the model gets only these tokens, as one flat list, and so computes no padding.
    present: Tensor | None = None
    layer: int = 0

    def extend(self, keys: Tensor, values: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """Store one layer's new keys and values, and return those in the first `length` slots."""
        layer = torch.full_like(self.slots, self.layer)  # with a plain number, torch.compile would copy the whole layer
        self.entries[:, layer, :, :, self.slots] = torch.stack([keys, values], dim=1).movedim(3, 0)  # tokens first
        return self.entries[:, self.layer, 0, :, :length], self.entries[:, self.layer, 1, :, :length]


def without_padding(x: Tensor, present: Tensor | None) -> Tensor:
    """[rows, tokens, ...] -> [the tokens that are present, ...]."""
    return x if present is None else x[present]


def with_padding(x: Tensor, present: Tensor | None) -> Tensor:
    """The inverse of `without_padding`, with zeros as padding."""
    return x if present is None else x.new_zeros(*present.shape, x.shape[-1]).index_put_((present,), x)


def rope_frequencies(arch: Architecture) -> Tensor:
    """Radians per position for each pair of channels. Llama 3 divides the low frequencies by `factor`."""
    frequencies = 1.0 / arch.rope_theta ** (torch.arange(0, arch.head_width, 2, device="cpu") / arch.head_width)
    if arch.rope_scaling is None:
        return frequencies
    factor, low, high, original_context = arch.rope_scaling
    turns = original_context * frequencies / (2 * math.pi)
    return torch.lerp(frequencies / factor, frequencies, ((turns - low) / (high - low)).clamp(0, 1))


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each pair (a, b) of channels i and i + head_width/2 to (a cos - b sin, b cos + a sin)."""
    a, b = x.chunk(2, dim=-1)
    return torch.addcmul(x * cos, torch.cat([b, a], dim=-1), sin)  # `Model.forward` has negated half of `sin`


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float | None) -> Tensor:
    """softmax(q k^T * scale + bias) v, for q [rows, kv_heads, tokens, heads_per_kv, head_width].

    A CPU's kernel also computes the scores that are masked. So on a CPU the queries go in blocks, and each block gets
    only the keys up to its own last token.
    """
    tokens, heads_per_kv = q.shape[2:4]
    with sdpa_kernel(KERNELS):
        if tokens <= QUERY_BLOCK or not q.is_cpu:
            return F.scaled_dot_product_attention(q.flatten(2, 3), k, v, attn_mask=bias, scale=scale)
    seen, results = k.shape[2] - tokens, []
    for block, its_bias in zip(q.split(QUERY_BLOCK, 2), bias.split(QUERY_BLOCK * heads_per_kv, 2), strict=True):
        seen += block.shape[2]
        results.append(attend(block, k[:, :, :seen], v[:, :, :seen], its_bias[..., :seen], scale))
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
        arch, present = self.arch, cache.present if cache else None
        qkv = with_padding(self.qkv(x), present).unflatten(2, (-1, arch.head_width)).transpose(1, 2)
        q, k, v = qkv.split([arch.heads, arch.kv_heads, arch.kv_heads], dim=1)  # [rows, heads, tokens, head_width]
        q = rotate(self.q_norm(q), cos, sin)
        k = rotate(self.k_norm(k), cos, sin)
        if cache is not None:
            k, v = cache.extend(k, v, length=bias.shape[-1])
        # Grouped-query attention: heads that share a KV head are treated as extra queries, so k and v need no copies.
        q = q.unflatten(1, (arch.kv_heads, -1)).transpose(2, 3)  # [rows, kv_heads, tokens, heads_per_kv, head_width]
        y = attend(q, k, v, bias, arch.attention_scale).unflatten(2, q.shape[2:4])
        return self.out(without_padding(y.transpose(1, 2).flatten(2), present))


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

        `mask` [rows, tokens, slots] is true where a token may attend, which is never to a later token.
        The slots are those of the cache; without a cache, they are the tokens themselves.
        If the cache has `present`, then `tokens` and the result have one axis in place of [rows, tokens].
        """
        x = self.embedding(tokens) * self.arch.embedding_scale
        angles = positions[:, None, :, None] * self.frequencies.to(x.device)  # [rows, 1, tokens, head_width/2]
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        cos, sin = torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)  # as `rotate` takes them
        bias = torch.where(mask, 0.0, -math.inf).to(x.dtype)  # the mask, as a term of the attention scores
        heads_per_kv = self.arch.heads // self.arch.kv_heads
        bias = bias[:, None].repeat_interleave(heads_per_kv, dim=2)  # [rows, 1, tokens * heads_per_kv, slots]
        for layer, block in enumerate(self.blocks):
            x = block(x, cos, sin, bias, replace(cache, layer=layer) if cache else None)
        return self.norm(x)

    def logits(self, hidden: Tensor, temperature: float = 1.0) -> Tensor:
        """fp32 logits [..., vocabulary]. Separate from `forward`, so that callers pay only for the tokens they need."""
        return self.head(hidden).float().div_(self.arch.logit_divisor * temperature)

    def empty_cache(self, rows: int, slots: int) -> Tensor:
        """Entries for a `Cache`. Zeros, because a masked slot is still multiplied, and 0 * NaN is NaN."""
        arch = self.arch
        return self.head.weight.new_zeros(rows, arch.layers, 2, arch.kv_heads, slots, arch.head_width)
