"""The built-in models. Each has one spec, which owns its network and its recipe."""

from tff_clientdp.models.cnn import Cnn
from tff_clientdp.models.curves import Curves
from tff_clientdp.models.dense import Auto, Linear, Mlp
from tff_clientdp.models.head import Head
from tff_clientdp.models.language import NextCharacter, Ngram, Rnn, Transformer
from tff_clientdp.models.lora import Lora
from tff_clientdp.models.scatter import Scatter
from tff_clientdp.models.spec import ModelSpec

_SPECS = Auto, Linear, Curves, Head, Mlp, Cnn, Scatter, Ngram, Rnn, Transformer, NextCharacter, Lora
MODELS: dict[str, ModelSpec] = {spec.name: spec() for spec in _SPECS}


def spec_of(model: object) -> ModelSpec:
    """Takes a built-in model's name, or the user's own model, which gets the general defaults."""
    return MODELS.get(model, ModelSpec()) if isinstance(model, str) else ModelSpec()
