"""The transformer, its adapters and its files."""

import json
import sys

import equinox as eqx
import huggingface_hub.constants
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from scipy.special import erf, log_softmax, softmax

from dsbo_jax import problems
from dsbo_jax.problems.transformer import Config
from tests.reference import KEY

TEXT = "Agents agree by gossip.\nSeñor, 42 \N{MULTIPLICATION SIGN} 7!"
TOKENS = np.array([3, 255, 0, 3, 77], np.uint8)
# Each option differs from its default, and the blocks are many enough to be recomputed.
CONFIG = Config(256, 8, 4, 7, 2, 6, "gelu", 0.1, False, True, False)

compute_outputs = jax.jit(lambda model, tokens: (model(tokens), model.compute_loss(tokens)))


@pytest.fixture
def model():
    rng, shapes = np.random.default_rng(0), CONFIG.list_shapes()
    parameters = {name: np.float32(rng.normal(0, 0.7, shape)) for name, shape in shapes.items()}
    return problems.Transformer(parameters, CONFIG)


@pytest.fixture
def directory(model, tmp_path):
    problems.save_gpt2(model, tmp_path / "model")
    return tmp_path / "model"


def compute_reference_logits(tensors):
    """GPT-2 with `CONFIG` on `TOKENS`, as a NumPy loop over the tensors of a saved file."""

    def apply_layer(name, h):
        weight, bias = (tensors[f"transformer.{name}.{part}"] for part in ("weight", "bias"))
        if "ln_" not in name:
            return h @ weight + bias
        return (h - h.mean(1)[:, None]) / np.sqrt(h.var(1)[:, None] + 0.1) * weight + bias

    h = np.float64(
        tensors["transformer.wte.weight"][TOKENS] + tensors["transformer.wpe.weight"][:5]
    )
    for n in range(7):
        q, k, v = np.split(apply_layer(f"h.{n}.attn.c_attn", apply_layer(f"h.{n}.ln_1", h)), 3, 1)
        attended = np.zeros_like(h)
        for t in range(5):
            for head in np.s_[:2, 2:]:
                attended[t, head] = (
                    softmax(k[: t + 1, head] @ q[t, head] / (n + 1)) @ v[: t + 1, head]
                )
        h += apply_layer(f"h.{n}.attn.c_proj", attended)
        inner = apply_layer(f"h.{n}.mlp.c_fc", apply_layer(f"h.{n}.ln_2", h))
        h += apply_layer(f"h.{n}.mlp.c_proj", inner * (1 + erf(inner / 2**0.5)) / 2)
    return apply_layer("ln_f", h) @ tensors["lm_head.weight"].T


def test_saved_adapter_matches_numpy_on_merged_weights(model, directory, tmp_path):
    adapted, rng = model.add_lora(KEY, rank=3), np.random.default_rng(1)
    tensors = load_file(directory / "model.safetensors")
    expected = compute_reference_logits(tensors)
    np.testing.assert_allclose(compute_outputs(adapted, TOKENS)[0], expected, atol=1e-4)

    adapters = jax.tree.map(lambda v: np.float32(rng.normal(0, 0.3, v.shape)), adapted.adapters)
    adapted = eqx.tree_at(lambda tree: tree.adapters, adapted, adapters)
    problems.save_gpt2(adapted, tmp_path / "adapter")
    saved = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    config = json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())
    for name in (name for name in saved if "lora_A" in name):
        update = saved[name.replace("lora_A", "lora_B")] @ saved[name]
        base_name = name.removeprefix("base_model.model.").replace(".lora_A", "")
        tensors[base_name] = tensors[base_name] + config["lora_alpha"] / config["r"] * update.T
    expected, (logits, loss) = compute_reference_logits(tensors), compute_outputs(adapted, TOKENS)
    np.testing.assert_allclose(logits, expected, atol=1e-4)
    assert loss == pytest.approx(-log_softmax(expected, 1)[range(4), TOKENS[1:]].mean(), abs=1e-4)


def test_saved_model_loads_from_shards_with_a_byte_tokenizer(model, directory):
    tensors = load_file(directory / "model.safetensors")
    (directory / "model.safetensors").unlink()
    shards = {name: f"{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file(
            {name: v for name, v in tensors.items() if shards[name] == shard}, directory / shard
        )
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    loaded, tokenize = problems.load_gpt2(directory)
    assert loaded.config == CONFIG
    np.testing.assert_equal(jax.device_get(loaded.parameters), model.parameters)
    text = TEXT + "".join(map(chr, range(300)))
    assert tokenize(text).tolist() == list(text.encode())
    with pytest.raises(FileExistsError):
        problems.save_gpt2(model, directory)


def test_distilgpt2_matches_transformers(monkeypatch):
    """The expected values are from transformers 5.27.1 on PyTorch 2.13."""
    # The HTTP client overflows on a timeout above 24 days, which some mirrors recommend.
    timeout = min(huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT, 3600)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", timeout)
    model, tokenize = problems.load_gpt2("distilbert/distilgpt2")
    tokens = tokenize(TEXT)
    assert tokens.tolist()[:9] == [10262, 658, 4236, 416, 30914, 13, 198, 4653, 12654]
    logits, loss = jax.device_get(compute_outputs(model, tokens))
    expected = [[-31.3412, -28.7219, -31.3713], [-52.4785, -51.9356, -48.3215]]
    np.testing.assert_allclose(logits[np.ix_([0, -1], [0, 262, 50256])], expected, atol=2e-3)
    assert loss == pytest.approx(6.94521, abs=1e-4)


@pytest.mark.parametrize(
    ("file_name", "change", "cause"),
    [
        ("config.json", {"model_type": "llama"}, "model_type is 'llama'"),
        ("config.json", {"activation_function": "mish"}, "activation_function is 'mish'"),
        ("config.json", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("config.json", {"n_layer": 8}, r"needs h\.7\..*no such tensor"),
        ("config.json", {"n_inner": None}, r"\(4, 16\), but there is \(4, 6\)"),
        ("config.json", {"n_head": 3}, "n_head"),
        ("config.json", {"n_embd": "4"}, "n_embd"),
        ("config.json", {"vocab_size": 9}, "tokenizer has 256 tokens"),
        ("config.json", "{", "config.json is not valid JSON"),
        ("model.safetensors", "a Git LFS pointer", "not a valid safetensors file"),
        ("model.safetensors", None, "has no model.safetensors"),
        ("tokenizer.json", None, "has no tokenizer.json"),
    ],
)
def test_unsupported_model_is_rejected(directory, file_name, change, cause):
    path = directory / file_name
    content = (
        json.dumps(json.loads(path.read_text()) | change) if isinstance(change, dict) else change
    )
    path.write_text(content) if content else path.unlink()
    with pytest.raises(ValueError, match=f"Cannot load the model .*{cause}"):
        problems.load_gpt2(directory)


def test_missing_extra_is_named(monkeypatch, directory):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(ModuleNotFoundError, match=r"tokenizers.*\[pretrained\]"):
        problems.load_gpt2(directory)


def test_invalid_arguments_are_rejected(model):
    with pytest.raises(ValueError, match="at most 8 tokens"):
        model(np.zeros(9, int))
    with pytest.raises(ValueError, match="multiple of head_count"):
        problems.Transformer.create(KEY, width=5)
    with pytest.raises(ValueError, match="already has adapters"):
        model.add_lora(KEY).add_lora(KEY)
