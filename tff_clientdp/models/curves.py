"""The default for tables: a linear model on each row and its curves, and how many it can afford.

The constants were chosen on the tables in `experiments/table_sources.py`, but for the unseen ones.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tff_clientdp.backends.protocol import Network
from tff_clientdp.data.baseline import GradientStatistics
from tff_clientdp.data.population import FederatedData
from tff_clientdp.errors import InputError
from tff_clientdp.models.dense import Linear, dense, training_and_noise
from tff_clientdp.models.spec import Values
from tff_clientdp.privacy.plan import Plan
from tff_clientdp.tables.curves import MAX_CURVES, Candidates
from tff_clientdp.tables.encoding import Encoding

_PROMISE_PER_ERROR = 6
# The 95th percentile of the gradients' norms over their median, for a normal label.
_USUAL_TAIL = 4
# The factor on the clip norm, where the curves make up most of a row.
_SHORTER_ERRORS = 0.3
# The curves of all rows are held in memory.
_MOST_CURVE_VALUES = 3e7


class Curves(Linear):
    """Its width is the number of curves, which are as many as stand out from the noise."""

    name, hidden, reads_tables = "curves", (0,), True

    def network(self, settings: Any, data: FederatedData) -> Network:
        curves = _candidates(data).first(settings.hidden[0])
        return Network(dense, is_linear=True, curves=curves)

    def check_widths(self, hidden: Sequence[int] | None) -> None:
        if hidden is not None and (len(hidden) > 1 or hidden[0] > MAX_CURVES):
            raise InputError(f"For curves, hidden is their number, which is at most {MAX_CURVES}.")

    def as_the_head_sees(self, values: Values, data: Any, plan: Plan) -> GradientStatistics:
        seen, candidates = data.gradients, _candidates(data)
        clarity = _clarity(data)
        values.fill(hidden=(_affordable(candidates, clarity, data, plan),))
        added = candidates.variance(values["hidden"][0])
        trace = seen.trace + added
        # What the curves explain leaves the errors, and so the gradients, shorter than at first.
        shorter = _SHORTER_ERRORS ** (math.sqrt(clarity) * min(1.5 * added / trace, 1))
        edges = seen.norms.edges + math.log2(math.sqrt(trace / seen.trace) * shorter)
        return replace(seen, trace=trace, norms=seen.norms._replace(edges=edges))


def _candidates(data: FederatedData) -> Candidates:
    return Candidates(Encoding.from_json(data.encoding or {}))


def _clarity(data: Any) -> float:
    """Returns how much a client tells of the label, beside one of a normal value, which has 1."""
    median, high = 2 ** data.gradients.norms.quantile(np.array([0.5, 0.95]))
    clarity = min(_USUAL_TAIL * median / high, 1) ** 2
    if data.classes is None:
        return clarity * (0.3 if data.fitted["labels"]["has_long_tail"] else 1)
    shares = data.baseline.shares
    return clarity * min(2 * float(1 - shares @ shares) / (len(shares) - 1) ** 2, 1) ** 2


def _affordable(candidates: Candidates, clarity: float, data: Any, plan: Plan) -> int:
    """Returns how many curves promise clearly more than the error of their own weights."""
    seen, (training, noise) = data.gradients, training_and_noise(data, plan)
    most = int(_MOST_CURVE_VALUES / max(training * seen.mean_size, 1))
    sampling = 0.5 / training / math.sqrt(seen.mean_size)
    for count, promise in enumerate(candidates.promises[:most]):
        trace = seen.trace + candidates.variance(count + 1)
        error = 4 * trace * (noise * plan.clients / training) ** 2 + sampling
        if promise * clarity < _PROMISE_PER_ERROR * error:
            return count
    return min(len(candidates.promises), most)
