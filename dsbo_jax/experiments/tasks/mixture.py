"""Learning the domain weights with which a language model best predicts a target text."""

import collections
import dataclasses
import functools
import json
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import optax
import pandas as pd
from jaxtyping import Array
from scipy.special import softmax
from scipy.stats import entropy

from ... import problems
from ...bilevel.data import Shards
from ...problems import Transformer
from ...solvers import Alternating
from ..figures import BLUE, create_figure, escape_formulas, save_figure
from .mixture_data import TextFiles, read_sequences
from .task import Task

_LOWER_STEPS = 5
# Adam changes a logit by at most about this much during a run, whatever the run's length.
_MAX_LOGIT_CHANGE = 8.0
_MAX_PLOTTED_DOMAINS = 30


@dataclasses.dataclass(frozen=True)
class Settings:
    """The settings of a run, with the defaults for the byte-level model."""

    sequence_length: int = 64
    batch_size: int = 8
    learning_rate: float = 3e-3
    baselines: bool = True
    steps: int = 600
    record_count: int = 10
    max_test_tokens: int = 32_768
    directory_name: str = "model"


_LORA_SETTINGS = Settings(
    learning_rate=1e-3, steps=300, record_count=4, max_test_tokens=4096, directory_name="adapter"
)


def build_task(
    files: TextFiles,
    agent_count: int,
    seed: int = 0,
    model_name: str | None = None,
    output_directory: Path | None = None,
    **overrides: float,
) -> Task:
    """Train a byte-level model on `files`, or LoRA adapters on the pretrained `model_name`.

    `overrides` replaces fields of `Settings`.
    """
    settings = dataclasses.replace(_LORA_SETTINGS if model_name else Settings(), **overrides)  # type: ignore[arg-type]
    length = settings.sequence_length
    if not 0 < settings.learning_rate < np.inf:
        raise ValueError(f"--learning-rate must be positive, but is {settings.learning_rate}.")
    if output_directory and (path := output_directory / settings.directory_name).exists():
        raise ValueError(f"{path} exists, and is never overwritten. Move it, or change --out.")
    if model_name:
        model, tokenize = problems.load_gpt2(model_name)
        model = model.add_lora(jax.random.key(seed))
    else:
        model, tokenize = (
            Transformer.create(jax.random.key(seed), context_length=length),
            _encode_bytes,
        )
    if length > model.config.n_positions:
        raise ValueError(
            f"{model_name} takes at most {model.config.n_positions} tokens, but --sequence-length "
            f"is {length}. Lower it."
        )
    training, target, test, overlap = read_sequences(files, tokenize, length, agent_count)
    sizes = collections.Counter[str]()
    for domains in training:
        sizes.update({name: rows.size for name, rows in domains.items()})
    names, title = sorted(sizes), f"Data mixture on {files.name}"
    target_shards = Shards.split(target, agent_count, settings.batch_size, seed=seed)
    # Evenly spaced sequences represent a long test text.
    test_count = min(len(test), max(1, settings.max_test_tokens // length))
    test = test[np.arange(test_count) * len(test) // test_count]

    def build_table(x: Array) -> pd.DataFrame:
        table = pd.DataFrame({"domain": names, "weight": softmax(np.asarray(x, float))})
        table["tokens"] = [sizes[name] for name in names]
        return table.sort_values("weight", ascending=False, kind="stable")

    def get_weights(x: Array) -> dict[str, float]:
        return build_table(x).set_index("domain")["weight"].to_dict()

    def compute_metrics(x: Array, y: Transformer) -> dict[str, float]:
        loss = _compute_mean_loss(y, test, settings.batch_size)
        domain_count = np.exp(entropy(softmax(np.asarray(x, float))))
        return {"test_loss": float(loss), "effective_domain_count": float(domain_count)}

    def save_results(x: Array, y: Transformer, directory: Path) -> None:
        problems.save_gpt2(y, directory / settings.directory_name)
        (directory / "weights.json").write_text(json.dumps(get_weights(x), indent=2) + "\n")
        _save_weight_figure(build_table(x), title, directory / "weights")

    def build_variant(lower_steps: int, weights: dict[str, int] | None = None) -> Task:
        return Task(
            title=title,
            problem=problems.mixture(
                Transformer.compute_loss,
                model,
                training,
                target_shards,
                batch_size=settings.batch_size,
                weights=weights,
            ),
            steps=settings.steps,
            upper_step=0.03,
            lower_step=0.3,
            compute_scores=lambda x, y: {
                "target_overlap": overlap,
                "weights": {name: round(weight, 4) for name, weight in get_weights(x).items()},
            },
            save_figures=save_results,
            record_count=settings.record_count,
            compute_history_metrics=compute_metrics,
            build_neural_solver=functools.partial(
                _build_solver, settings.learning_rate, lower_steps
            ),
        )

    # With a period longer than any run, x keeps its initial value.
    fixed_weights = {"uniform_weights": None, "size_weights": sizes} if settings.baselines else {}
    baselines = {name: build_variant(2**31 - 1, weights) for name, weights in fixed_weights.items()}
    return dataclasses.replace(build_variant(_LOWER_STEPS), baselines=baselines)


def _encode_bytes(text: str) -> np.ndarray:
    return np.frombuffer(text.encode(), np.uint8)


def _build_solver(learning_rate: float, lower_steps: int, steps: int) -> Alternating:
    warmup_steps = steps // 20 + 1
    schedule = optax.warmup_cosine_decay_schedule(
        0, learning_rate, warmup_steps, max(steps, warmup_steps + 1), learning_rate / 10
    )
    lower_optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, b2=0.99))
    upper_rate = min(0.1, _MAX_LOGIT_CHANGE * _LOWER_STEPS / max(steps, 1))
    # The first hypergradients are far larger than later ones, so the second moment decays quickly.
    upper_optimizer = optax.adam(upper_rate, b2=0.9)
    return Alternating(upper_optimizer, lower_optimizer, lower_steps=lower_steps)


@eqx.filter_jit
def _compute_mean_loss(model: Transformer, sequences: np.ndarray, batch_size: int) -> Array:
    return jax.lax.map(lambda row: model.compute_loss(row), sequences, batch_size=batch_size).mean()


def _save_weight_figure(table: pd.DataFrame, title: str, stem: Path) -> None:
    """Plot the largest weights of `table` beside the two baselines, and save it with `table`."""
    rows = table.assign(size=table["tokens"] / table["tokens"].sum()).head(_MAX_PLOTTED_DOMAINS)
    figure, (ax,) = create_figure(title, columns=1, size=(7, 1.6 + 0.4 * len(rows)))
    indices = np.arange(len(rows))
    bars = ax.barh(indices - 0.2, rows["weight"], 0.4, color=BLUE, label="learned")
    ax.bar_label(bars, fmt="{:.1%}", padding=3, fontsize="small")
    ax.barh(indices + 0.2, rows["size"], 0.4, color="0.7", label="in proportion to size")
    ax.axvline(1 / len(table), color="0.3", linestyle=":", label="uniform")
    ax.set_yticks(indices, rows["domain"].str.slice(stop=40), parse_math=False)
    ax.set(xlabel="weight", xmargin=0.12, yinverted=True)
    figure.legend(frameon=False, loc="outside lower center", ncols=3)
    save_figure(figure, table.assign(domain=escape_formulas(table["domain"])), stem)
