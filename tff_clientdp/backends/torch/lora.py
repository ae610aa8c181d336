"""A pretrained causal language model with a LoRA adapter, which is all that is trained or saved."""

from __future__ import annotations

import functools
import inspect
import json
import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import peft
import torch
from torch import nn

from tff_clientdp.backends.keras.objective import Objective, Tokens
from tff_clientdp.backends.protocol import (
    ADAPTER_CONFIG,
    ADAPTER_FILE,
    MAX_RANK,
    Algorithm,
    Network,
    Saved,
    Trainer,
    Work,
)
from tff_clientdp.backends.torch import task as modules
from tff_clientdp.backends.torch.preparation import ModuleScoring, PreparedModule
from tff_clientdp.backends.torch.saved import as_bytes, load_into
from tff_clientdp.backends.torch.shared_pass import SharedPass, never_mixes_rows
from tff_clientdp.backends.torch.task import TorchTask
from tff_clientdp.backends.torch.trainer import OneAtATime, TorchTrainer
from tff_clientdp.data.population import FederatedData
from tff_clientdp.data.text import LANGUAGE_MODEL, PretrainedVocabulary
from tff_clientdp.errors import InputError, check_count
from tff_clientdp.jsonable import as_json
from tff_clientdp.privacy.plan import Plan
from tff_clientdp.privacy.statistics import ClientIndex
from tff_clientdp.runtime import Cores, digest
from tff_clientdp.tables.pretrained.pins import Pin, load_transformer
from tff_clientdp.tables.sparse_rows import Features

# About this many windows of text are scored, as each takes half as long as training on it.
SCORED_WINDOWS = 512
_MOST_CONTEXT = 1024


class AdaptedModel(nn.Module):
    """Takes tokens, and returns logits. It never drops out, as that only blurs a gradient."""

    def __init__(self, pin: Pin, rank: int) -> None:
        super().__init__()
        self.pin, base = pin, modules.fresh_copy(_base(json.dumps(pin.to_json())))
        config = peft.LoraConfig(
            task_type="CAUSAL_LM", r=rank, lora_alpha=rank, target_modules="all-linear"
        )
        with warnings.catch_warnings(action="ignore"):  # It tells of GPT-2's transposed weights.
            self.model = peft.get_peft_model(base, config)
        self.eval()

    def train(self, mode: bool = True) -> AdaptedModel:
        return super().train(False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=tokens.long(), use_cache=False).logits


@functools.lru_cache(1)
def _base(pin: str) -> nn.Module:
    """All builds share one copy of the pretrained weights."""
    model, missing = load_transformer(
        Pin(**json.loads(pin)).paths(LANGUAGE_MODEL), "AutoModelForCausalLM"
    )
    if missing:
        raise InputError(
            f"The pretrained model's weights lack {min(missing)}. Give a causal language model."
        )
    for each in model.parameters():
        each.is_pretrained = True
    tokens = torch.tensor([[1, 2, 3], [1, 2, 4]])
    one, other = model(input_ids=tokens).logits[:, :2]
    if not torch.allclose(one, other, atol=1e-3):
        raise InputError("The pretrained model reads ahead, so it is no causal language model.")
    return model


@dataclass(frozen=True, eq=False)
class AdapterTask(TorchTask):
    def trainer(self, algorithm: Algorithm, cores: Cores, diagnostics: bool) -> Trainer:
        """Whether a client shares a pass follows from the model and its own size alone."""
        alone, module = OneAtATime(self, algorithm, cores), self.new_module()
        if not (never_mixes_rows(module) and algorithm.is_plain and algorithm.local_epochs == 1):
            return TorchTrainer(self, algorithm, diagnostics, alone.updates)
        together = SharedPass(module, cores)

        def updates(work: Work) -> Iterator[np.ndarray]:
            is_one_step = work.cohort.sizes <= algorithm.batch_size
            yield from together.updates(self, work._replace(cohort=work.cohort.take(is_one_step)))
            yield from alone.updates(work._replace(cohort=work.cohort.take(~is_one_step)))

        return TorchTrainer(self, algorithm, diagnostics, updates)


class PreparedAdapter(PreparedModule):
    is_pretrained = True

    def __init__(
        self, data: FederatedData, network: Network, cores: Cores, settings: Any, plan: Plan
    ) -> None:
        super().__init__(
            replace(data, is_scored=_some_windows(data)), network, cores, settings, plan
        )
        self.task = AdapterTask(**vars(self.task))

    @functools.cached_property
    def scoring(self) -> Any:
        return AdapterScoring(self.at, self.task, self.data, self._cores, self.first_weights, {})

    def fingerprint(self) -> dict[str, Any]:
        """The data's fingerprint has the pretrained model's hash."""
        return {"layers": [f"an adapter of shapes {list(self.task.shapes)}"]}

    def _as_saved(self, module: Any) -> Saved:
        return SavedAdapter(module)

    def _objective(self, trial: np.ndarray) -> Any:
        return Objective({"": Tokens(padding=self.data.padding)})


def _some_windows(data: FederatedData) -> np.ndarray:
    """Flags evenly spaced ones: of the public test data, or else of each client on its own."""
    if data.protected is None:
        count = len(data.test_labels)
        return np.isin(np.arange(count), np.linspace(0, count - 1, SCORED_WINDOWS).astype(int))
    assert data.statistics is not None
    held_out = data.statistics.clients * data.protected.test_fraction
    index, each = ClientIndex(data.protected.owners), math.ceil(SCORED_WINDOWS / max(held_out, 16))
    return index.ranks() % np.ceil(index.sizes / each)[index.owners] == 0


@dataclass(frozen=True, eq=False)
class AdapterScoring(ModuleScoring):
    """In place of a constant guess, it scores the weights that the run began with."""

    cores: Cores
    first_weights: np.ndarray
    known: dict[str, Any]

    def metric_sums(self, weights: np.ndarray | None, guesses: Any) -> Any:
        weights = self.first_weights if weights is None else weights
        if (key := digest([weights])) not in self.known:
            module, examples = self.at(weights), self.data.scored
            if never_mixes_rows(module):
                tokens = examples.features[examples.rows]
                self.known[key] = SharedPass(module, self.cores).metric_sums(
                    tokens, examples.labels
                )
            else:
                self.known[key] = super().metric_sums(weights, None)
        return self.known[key]


class SavedAdapter:
    """It follows `Saved`, and its native model is `peft`'s."""

    input_shape = None

    def __init__(self, module: AdaptedModel) -> None:
        self._module, self.native = module, module.model
        self.description: dict[str, Any] = {}

    @classmethod
    def read(cls, vocabulary: PretrainedVocabulary, config: bytes, weights: bytes) -> SavedAdapter:
        try:
            rank = check_count("r", json.loads(config)["r"], at_most=MAX_RANK)
        except (ValueError, LookupError, TypeError):
            raise InputError(f"{ADAPTER_CONFIG} is damaged. Restore it.") from None
        (found := cls(AdaptedModel(vocabulary.pin, rank))).load(weights)
        return found

    def outputs(self, examples: Features, is_table: bool = False) -> Any:
        return modules.predicted(self._module, examples)

    def reader(self, length: int) -> Callable[[list[int]], np.ndarray]:
        """It reads as far back as the model can, and not only as far as training did."""
        most = min(getattr(self.native.config, "max_position_embeddings", length), _MOST_CONTEXT)
        past, start, done, model = None, 0, 0, self.native.get_base_model()
        # transformers is renaming it, and passes over a name that it doesn't know.
        name = (
            "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        )

        def read(tokens: list[int]) -> np.ndarray:
            nonlocal past, start, done
            if len(tokens) - start > most:
                past, start = None, len(tokens) - most // 2
                done = start
            with torch.no_grad():
                given = {"input_ids": torch.tensor([tokens[done:]]), name: past}
                found = model(**given, use_cache=True)
            if (past := getattr(found, "past_key_values", None)) is not None:
                done = len(tokens)
            return found.logits[0, -1].numpy()

        return read

    def files(self) -> dict[str, bytes]:
        pin, config = self._module.pin, self.native.peft_config["default"].to_dict()
        config |= {
            "base_model_name_or_path": pin.name,
            "revision": pin.commit,
            "inference_mode": True,
        }
        config = {name: sorted(v) if isinstance(v, set) else v for name, v in config.items()}
        return {
            ADAPTER_FILE: as_bytes(self._tensors),
            ADAPTER_CONFIG: json.dumps(as_json(config), indent=2, sort_keys=True).encode(),
        }

    def load(self, content: bytes) -> None:
        load_into(self._tensors, content)

    @property
    def _tensors(self) -> dict[str, torch.Tensor]:
        return peft.get_peft_model_state_dict(self.native, save_embedding_layers=False)
