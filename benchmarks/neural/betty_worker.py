"""The mixture problem in Betty. `against_betty` runs this script under an interpreter with PyTorch.

The arguments are the path of the arrays and the settings as JSON. The script prints a line of JSON
when it is ready, and another after it has run each step count that it reads from standard input.

Betty gets its fastest configuration: finite differences, which permit fused attention, fused Adam,
TF32 products as in JAX, data on the device, and no learning-rate scheduler.
"""

import json
import logging
import sys
from importlib.metadata import version
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from betty.configs import Config, EngineConfig
from betty.engine import Engine
from betty.problems import ImplicitProblem
from torch.nn import functional


class Transformer(torch.nn.Module):
    """The model of `transformer.py`, with the parameters in `arrays` whose names start with y_."""

    def __init__(self, arrays: dict[str, torch.Tensor], block_count: int, head_count: int):
        super().__init__()
        self.block_count, self.head_count = block_count, head_count
        self.weights = torch.nn.ParameterDict(
            {name[2:]: array for name, array in arrays.items() if name.startswith("y_")}
        )

    def forward(self, sequences: torch.Tensor) -> torch.Tensor:
        def project_normalized(hidden: torch.Tensor, name: str) -> torch.Tensor:
            return functional.rms_norm(hidden, hidden.shape[-1:], eps=1e-5) @ weights[name]

        weights, inputs, targets = self.weights, sequences[:, :-1], sequences[:, 1:]
        hidden = functional.embedding(inputs, weights["tokens"]) + weights["positions"]
        for index in range(self.block_count):
            projections = project_normalized(hidden, f"blocks_{index}_attention_in")
            heads = projections.unflatten(-1, (3 * self.head_count, -1)).transpose(1, 2)
            attended = functional.scaled_dot_product_attention(*heads.chunk(3, 1), is_causal=True)
            attended = attended.transpose(1, 2).flatten(2)
            hidden = hidden + attended @ weights[f"blocks_{index}_attention_out"]
            activations = project_normalized(hidden, f"blocks_{index}_mlp_in")
            activations = functional.gelu(activations, approximate="tanh")
            hidden = hidden + activations @ weights[f"blocks_{index}_mlp_out"]
        logits = project_normalized(hidden, "output").flatten(0, 1)
        losses = functional.cross_entropy(logits, targets.flatten(), reduction="none")
        return losses.view(targets.shape).mean(1)


def build_engine(model: Transformer, arrays: dict[str, torch.Tensor], settings: Any) -> Engine:
    """Return Betty's engine, whose step is one step of `model`."""
    logits = torch.nn.ParameterList([arrays["x"]])
    forward = torch.compile(model) if settings.use_torch_compile else model

    def compute_losses(sequences: torch.Tensor) -> torch.Tensor:
        with torch.autocast(settings.device, torch.bfloat16, enabled=settings.use_bfloat16):
            return forward(sequences)

    def sample_batch(*names: str) -> list[torch.Tensor]:
        rows = torch.randint(len(arrays[names[0]]), [settings.batch_size], device=settings.device)
        return [arrays[name][rows] for name in names]

    class Upper(ImplicitProblem):
        def get_batch(self) -> Any:
            return sample_batch("validation")

        def training_step(self, batch: Any) -> torch.Tensor:
            return compute_losses(*batch).mean()

    class Lower(ImplicitProblem):
        def get_batch(self) -> Any:
            return sample_batch("training", "domain_indices")

        def training_step(self, batch: Any) -> torch.Tensor:
            sequences, domain_indices = batch
            domain_weights = len(logits[0]) * logits[0].softmax(0)
            return (domain_weights[domain_indices] * compute_losses(sequences)).mean()

    upper_optimizer = torch.optim.Adam(logits.parameters(), **settings.upper_adam)
    # Betty rebuilds the optimizer from its defaults, which fails for `torch.optim.AdamW`.
    lower_optimizer = torch.optim.Adam(
        model.parameters(), **settings.lower_adam, decoupled_weight_decay=True, fused=True
    )
    lower_config = Config(
        type="darts",
        unroll_steps=settings.lower_steps,
        gradient_clipping=settings.max_gradient_norm,
    )
    upper = Upper("upper", Config(), logits, upper_optimizer)
    lower = Lower("lower", lower_config, model, lower_optimizer)
    dependencies = {"u2l": {upper: [lower]}, "l2u": {lower: [upper]}}
    config = EngineConfig(strategy="cpu" if settings.device == "cpu" else "default")
    return Engine([upper, lower], config, dependencies)


def main() -> None:
    logging.disable(logging.INFO)
    settings = SimpleNamespace(**json.loads(sys.argv[2]))
    arrays = {
        name: torch.from_numpy(array.astype(np.int64) if array.dtype.kind == "i" else array)
        for name, array in np.load(sys.argv[1]).items()
    }
    arrays = {name: array.to(settings.device) for name, array in arrays.items()}
    model = Transformer(arrays, settings.block_count, settings.head_count)
    initial_losses = model(arrays["validation"][:4]).tolist()
    torch.backends.cuda.matmul.allow_tf32 = True
    engine = build_engine(model, arrays, settings)
    name = f"Betty {version('betty-ml')}, PyTorch {torch.__version__}"
    name += ", compiled" * settings.use_torch_compile
    print(json.dumps({"name": name, "initial_losses": initial_losses}), flush=True)
    for line in sys.stdin:
        engine.train_iters = int(line)
        engine.run()
        # Reading x waits for the device. A constant x would mean that Betty skipped its step.
        x = engine.upper.module[0].tolist()
        if not any(x) or not np.isfinite(x).all():
            raise RuntimeError(f"x is {x} after {engine.global_step} steps.")
        print(json.dumps(x), flush=True)


if __name__ == "__main__":
    main()
