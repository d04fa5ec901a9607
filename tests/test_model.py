"""The decoder and its folders, against transformers."""

import pytest
import torch
import transformers
from kinds import KINDS, LLAMA3, edited, theirs
from naive import sampler_of
from safetensors.torch import load_file, save_file
from tiny import EOS

from minigrpo import Config, UserError
from minigrpo.backend.export import save_model
from minigrpo.huggingface import load_model, locate, read_architecture
from minigrpo.tokenizer import Tokenizer

CHATS = [
    [{"role": "user", "content": "Write a query that counts the 12 orders of Zoë in 2024."}],
    [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "  What is the capital of 日本?\n"}],
    [{"role": role, "content": "Name a colour."} for role in ("user", "assistant", "user")],
]


@torch.no_grad()
def logits(model, ids):
    causal = torch.ones(1, len(ids), len(ids), dtype=torch.bool).tril()
    return model.logits(model(torch.tensor([ids]), torch.arange(len(ids))[None], causal))


@torch.no_grad()
def assert_same_as_transformers(folder):
    model, reference = load_model(folder), theirs(folder)
    tokenizer, their_tokenizer = Tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)
    prompts = [tokenizer.encode(chat) for chat in CHATS]
    assert prompts == [their_tokenizer.apply_chat_template(c, add_generation_prompt=True)["input_ids"] for c in CHATS]
    greedy = sampler_of(model, tokenizer.stop_ids, 16, 0.0, 512)(prompts, 1, [0])
    for ids, (completion,) in zip(prompts, greedy, strict=True):
        torch.testing.assert_close(logits(model, ids), reference(torch.tensor([ids])).logits, atol=1e-3, rtol=0)
        options = {
            "do_sample": False,
            "eos_token_id": list(tokenizer.stop_ids),
            "pad_token_id": EOS,
            "use_cache": False,
        }
        generated = reference.generate(
            torch.tensor([ids]), attention_mask=torch.ones(1, len(ids)), max_new_tokens=16, **options
        )
        assert completion == generated[0, len(ids) :].tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_ids_logits_and_greedy_completions_are_those_of_transformers(folders, kind):
    assert (folders / kind / "model.safetensors.index.json").exists()
    assert_same_as_transformers(folders / kind)


@pytest.mark.checkpoint
def test_the_default_checkpoint_gives_the_ids_logits_and_greedy_completions_of_transformers():
    assert_same_as_transformers(locate(Config.model))


@pytest.mark.checkpoint
def test_a_real_llama_gives_the_ids_logits_and_greedy_completions_of_transformers():
    try:
        folder = locate("HuggingFaceTB/SmolLM2-360M-Instruct")
    except UserError as error:  # a mirror of the hub may lack it, and only the default model is needed to run
        pytest.skip(str(error))
    assert_same_as_transformers(folder)


@pytest.mark.parametrize("kind", KINDS)
def test_transformers_loads_an_export_with_its_head_scalars_and_template(folders, kind, tmp_path):
    model = load_model(folders / kind)
    weights = {name: weight.detach().mul_(1.1) for name, weight in model.named_parameters()}
    save_model(weights, folders / kind, tmp_path / "export")
    ids = Tokenizer(folders / kind).encode(CHATS[0])
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    assert exported.apply_chat_template(CHATS[0], add_generation_prompt=True)["input_ids"] == ids
    loaded = theirs(tmp_path / "export")(torch.tensor([ids])).logits
    torch.testing.assert_close(logits(model, ids), loaded, atol=1e-3, rtol=0)


@pytest.mark.parametrize("differs", [False, True])
def test_a_stored_head_is_used_and_exported_when_it_is_not_the_tied_embedding(tiny, tmp_path, differs):
    folder = edited(tiny, tmp_path, tie_word_embeddings=True)
    weights = load_file(tiny / "model.safetensors")
    if not differs:
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    model = load_model(folder).requires_grad_(False)
    assert model.arch.tied_head != differs and torch.equal(model.head.weight, weights["lm_head.weight"])
    save_model(dict(model.named_parameters()), folder, tmp_path / "export")
    assert read_architecture(tmp_path / "export").tied_head != differs
    for source in (folder, tmp_path / "export"):
        torch.testing.assert_close(logits(model, [1, 2]), theirs(source)(torch.tensor([[1, 2]])).logits)


def test_only_the_default_model_is_pinned_and_a_given_revision_wins(monkeypatch):
    monkeypatch.setattr("minigrpo.huggingface.snapshot_download", lambda model, revision, **_: str(revision))
    monkeypatch.setattr("minigrpo.huggingface.read_architecture", lambda folder: None)
    assert len(locate(Config.model).name) == 40
    assert (locate(Config.model, "main").name, locate("some/other").name) == ("main", "None")


def test_a_config_of_transformers_4_gives_the_same_architecture(folders, tmp_path):
    scaling = {key: value for key, value in LLAMA3.items() if key != "rope_theta"}
    old = edited(folders / "llama", tmp_path, drop="rope_parameters", rope_theta=500.0, rope_scaling=scaling)
    assert read_architecture(old) == read_architecture(folders / "llama")
    assert read_architecture(old).rope_scaling == (8, 1, 4, 16)


@pytest.mark.parametrize(
    ("kind", "change", "named"),
    [
        ("llama", {"model_type": "gemma"}, "gemma"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"attention_bias": True}, "attention_bias"),
        ("llama", {"num_hidden_layers": 3}, "layers.2"),
        ("llama", {"intermediate_size": 64}, "shape"),
        ("qwen3", {"rope_parameters": {"rope_type": "yarn"}}, "yarn"),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window"),
        ("granitemoehybrid", {"layer_types": ["attention", "mamba"]}, "mamba"),
        ("granitemoehybrid", {"num_local_experts": 4}, "num_local_experts"),
    ],
)
def test_what_would_change_the_logits_is_refused_by_name(folders, tmp_path, kind, change, named):
    with pytest.raises(UserError, match=named):
        load_model(edited(folders / kind, tmp_path, **change))
