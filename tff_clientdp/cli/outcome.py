"""What a command has to say."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Outcome(NamedTuple):
    text: str
    json: Mapping[str, Any]
    status: int = 0
