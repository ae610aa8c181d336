"""What the user asked of the fitting."""

from dataclasses import dataclass, field

from tff_clientdp.data.tables.table import listing
from tff_clientdp.errors import InputError


@dataclass(frozen=True)
class Options:
    """JSON values. `typed_categorical` are the columns whose own type says they are categories."""

    label: str
    task: str | None
    classes: list[str] | None
    features: list[str] = field(default_factory=list)
    categorical: list[str] = field(default_factory=list)
    public: list[str] = field(default_factory=list)
    decimal: str | None = "."
    date_order: str | None = None
    numeric: list[str] = field(default_factory=list)
    text: list[str] = field(default_factory=list)
    typed_categorical: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        numeric, categorical, text = map(set, (self.numeric, self.categorical, self.text))
        if twice := numeric & categorical | numeric & text | categorical & text:
            raise InputError(
                f"The column {listing(sorted(twice))} is listed as more than one of numeric, "
                "categorical and text. Choose one."
            )
