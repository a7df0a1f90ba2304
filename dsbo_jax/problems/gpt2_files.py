"""Loading and saving a `Transformer` in the file formats of transformers and PEFT."""

import functools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from ..bilevel.variables import strip_markers
from ..common.checks import validate_integer
from .transformer import ACTIVATIONS, LINEAR_LAYERS, Config, Transformer

Tokenize = Callable[[str], Int[np.ndarray, " tokens"]]


def load_gpt2(source: str | os.PathLike[str]) -> tuple[Transformer, Tokenize]:
    """Return a pretrained model of the GPT-2 family in float32, and a function from text to tokens.

    This needs the extra `pretrained`.

    Args:
        source: A directory, or a name on the Hugging Face hub such as "distilbert/distilgpt2". It
            must have config.json, tokenizer.json and safetensors weights.
    """
    try:
        import tokenizers
        from huggingface_hub import errors, hf_hub_download
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"A pretrained model needs {error.name}. Install dsbo-jax with its extra, [pretrained]."
        ) from error
    is_local = Path(source).is_dir()
    name = str(Path(source).resolve() if is_local else source)

    @functools.cache
    def find_file(file_name: str) -> Path | None:
        if is_local:
            return path if (path := Path(name, file_name)).is_file() else None
        try:
            return Path(hf_hub_download(name, file_name))
        except errors.RemoteEntryNotFoundError:
            return None
        except (OSError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise ValueError(f"it is no directory, and the download failed ({cause})") from error

    def get_file(file_name: str) -> Path:
        if (path := find_file(file_name)) is None:
            raise ValueError(f"it has no {file_name}. Save it with transformers' save_pretrained")
        return path

    try:
        # The config comes first, so that the weights of an unsupported model are not downloaded.
        config = _parse_config(_read_json(get_file("config.json")))
        tokenizer = tokenizers.Tokenizer.from_file(get_file("tokenizer.json")).compile()
        if (size := tokenizer.get_vocab_size()) > config.vocab_size:
            raise ValueError(f"its tokenizer has {size} tokens, but vocab_size={config.vocab_size}")
        file_names = {"model.safetensors"}
        if not find_file(*file_names) and (index := find_file("model.safetensors.index.json")):
            file_names = set(_read_json(index)["weight_map"].values())
        parameters = _read_parameters(list(map(get_file, file_names)), config)
    except ValueError as error:
        raise ValueError(f"Cannot load the model {name!r}: {str(error).rstrip('.')}.") from error

    def tokenize_text(text: str) -> np.ndarray:
        encoding = tokenizer.encode(text, add_special_tokens=False, padding=None, truncation=None)
        return np.array(encoding.ids, np.int32)

    return Transformer(parameters, config, source=name), tokenize_text


def save_gpt2(model: Transformer, directory: str | os.PathLike[str]) -> None:
    """Write `model` to `directory`, which must not exist.

    A model with adapters is written as a LoRA adapter for `peft.PeftModel.from_pretrained`, without
    its frozen parameters. Any other is written for `transformers.GPT2LMHeadModel.from_pretrained`
    and `load_gpt2`, with a tokenizer if its tokens are bytes.
    """
    from safetensors.numpy import save

    tensors: dict[str, np.ndarray] = {}
    documents: dict[str, Any] = {}
    if model.adapters:
        file_name = "adapter_model.safetensors"
        for name, matrices in model.adapters.items():
            for letter, stacked in zip("AB", matrices, strict=True):
                tensors |= _unstack_blocks(f"h.{name}.lora_{letter}.weight", np.asarray(stacked).mT)
        tensors = {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}
        rank = model.adapters[LINEAR_LAYERS[0]][0].shape[-1]
        documents["adapter_config.json"] = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": model.source,
            "r": rank,
            "lora_alpha": rank,
            "target_modules": LINEAR_LAYERS,
            "fan_in_fan_out": True,
        }
    else:
        file_name = "model.safetensors"
        for name, array in strip_markers(model.parameters).items():
            tensors |= _unstack_blocks(name, np.asarray(array))
        documents["config.json"] = {
            "model_type": "gpt2",
            "architectures": ["GPT2LMHeadModel"],
            **model.config._asdict(),
            **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0),
            **dict.fromkeys(("bos_token_id", "eos_token_id")),
        }
        if model.source is None:
            documents["tokenizer.json"] = _describe_byte_tokenizer()
            documents["tokenizer_config.json"] = {"tokenizer_class": "PreTrainedTokenizerFast"}
    # safetensors ignores an array's strides.
    content = save(jax.tree.map(np.ascontiguousarray, tensors), {"format": "pt"})
    Path(directory).mkdir(parents=True)
    Path(directory, file_name).write_bytes(content)
    for name, document in documents.items():
        Path(directory, name).write_text(json.dumps(document, indent=2) + "\n")


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path.name} is not valid JSON ({error})") from None


def _parse_config(entries: Any) -> Config:
    if (model_type := isinstance(entries, dict) and entries.get("model_type")) != "gpt2":
        raise ValueError(f"its model_type is {model_type!r}, and only 'gpt2' is supported")
    if entries.get("quantization_config") or entries.get("auto_map"):
        raise ValueError("its config has quantization_config or auto_map, which are not supported")
    config = Config(**{name: entries[name] for name in Config._fields if name in entries})
    for name in ("vocab_size", "n_positions", "n_embd", "n_layer", "n_head"):
        validate_integer(getattr(config, name), name)
    if config.n_embd % config.n_head:
        raise ValueError(f"its n_embd={config.n_embd} is no multiple of n_head={config.n_head}")
    if config.activation_function not in ACTIVATIONS:
        raise ValueError(
            f"its activation_function is {config.activation_function!r}, and only "
            f"{', '.join(ACTIVATIONS)} are supported"
        )
    return config


def _read_parameters(paths: list[Path], config: Config) -> dict[str, jax.Array]:
    """Return the parameters of `config` from the safetensors files `paths`, with blocks stacked."""
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    tensors: dict[str, np.ndarray] = {}
    for path in paths:
        try:
            tensors |= {k.removeprefix("transformer."): v for k, v in load_file(path).items()}
        except SafetensorError as error:
            raise ValueError(f"{path.name} is not a valid safetensors file ({error})") from None

    def pop_tensor(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if (actual := tensors[name].shape if name in tensors else "no such tensor") != shape:
            raise ValueError(f"config.json needs {name} of shape {shape}, but there is {actual}")
        return tensors.pop(name).astype(np.float32, copy=False)

    def pop_parameter(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if not name.startswith("h."):
            return pop_tensor(name, shape)
        return np.stack([pop_tensor(f"h.{n}{name[1:]}", shape[1:]) for n in range(shape[0])])

    return {k: jax.device_put(pop_parameter(k, v)) for k, v in config.list_shapes().items()}


def _unstack_blocks(name: str, array: np.ndarray) -> dict[str, np.ndarray]:
    """Return the tensors that store the parameter `name`, by their names in transformers."""
    if name.startswith("h."):
        return {f"transformer.h.{index}{name[1:]}": tensor for index, tensor in enumerate(array)}
    return {name if name.startswith("lm_head") else f"transformer.{name}": array}


def _describe_byte_tokenizer() -> dict[str, Any]:
    """Return a tokenizer.json that maps each byte of UTF-8 text to its value."""
    # GPT-2's vocabulary spells the bytes that are not printable with code points from 256 on.
    unprintable = [*range(33), *range(127, 161), 173]
    vocabulary = {chr(256 + unprintable.index(n) if n in unprintable else n): n for n in range(256)}
    options = dict.fromkeys(("add_prefix_space", "trim_offsets", "use_regex"), False)
    return {
        "version": "1.0",
        "added_tokens": [],
        **{key: {"type": "ByteLevel", **options} for key in ("pre_tokenizer", "decoder")},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
