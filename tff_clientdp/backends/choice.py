"""Finds the backend that trains a run's model."""

import sys
from typing import Any

from tff_clientdp.backends.protocol import Network, Prepared
from tff_clientdp.data.arrays import shape_of
from tff_clientdp.data.population import FederatedData
from tff_clientdp.errors import InputError
from tff_clientdp.privacy.plan import Plan
from tff_clientdp.runtime import Cores


def prepare(
    data: FederatedData, network: Network, cores: Cores, settings: Any, plan: Plan
) -> Prepared:
    """Only what the user's own function returns shows its framework."""
    from tff_clientdp.backends.keras.preparation import PreparedModel

    if network.is_pretrained:
        from tff_clientdp.backends.torch.lora import PreparedAdapter

        return PreparedAdapter(data, network, cores, settings, plan)
    if network.is_built_in:
        return PreparedModel(data, network, cores, settings, plan)
    try:
        first = network.builder(shape_of(data.features), data.outputs)()
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"The model function failed: {error!r}") from error
    if "torch" in sys.modules and isinstance(first, sys.modules["torch"].nn.Module):
        from tff_clientdp.backends.torch.preparation import PreparedModule

        return PreparedModule(data, network, cores, settings, plan)
    return PreparedModel(data, network, cores, settings, plan, first)
