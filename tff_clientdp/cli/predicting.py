"""The `predict` command: a trained model and a table in, a CSV file out."""

import argparse
import re
from pathlib import Path

from tff_clientdp.cli.planning import Outcome
from tff_clientdp.errors import InputError
from tff_clientdp.report.text import counted
from tff_clientdp.runs.storage.folder import make_folder, write_atomically
from tff_clientdp.runs.storage.ownership import refuse_foreign
from tff_clientdp.runs.trained_model import load_model

# A spreadsheet runs what starts so, unless it is a plain number.
_FORMULA = re.compile(r"^(?![-+]?[\d.]+$)(?=[-+=@\t\r])")


def predict(arguments: argparse.Namespace) -> Outcome:
    if arguments.prompt is not None:
        text = load_model(arguments.run).continue_text(arguments.prompt)
        return Outcome(text, {"continuation": text})
    if not (arguments.data and arguments.out):
        raise InputError("Give --data, the rows, and --out, the CSV file to write, or a --prompt.")
    out = Path(arguments.out).expanduser()
    refuse_foreign(out.parent, out.name, kind="predictions")
    model = load_model(arguments.run, text_encoder=arguments.text_encoder)
    if model.encoding is None:
        raise InputError(
            f"{arguments.run} was not trained on a table. Predict in Python, with "
            "load_model(folder).predict(examples)."
        )
    table = model.predict_table(arguments.data, encoding=arguments.encoding)
    if model.classes:
        as_text = {name: _FORMULA.sub("'", name) for name in model.classes}
        table["prediction"] = table["prediction"].map(as_text)
    make_folder(out.parent)
    write_atomically(out, table.to_csv(index=False, float_format="%.9g").encode())
    facts = {"rows": len(table), "columns": list(table), "out": str(out)}
    return Outcome(f"Wrote {counted(len(table), 'prediction')} to {out}", facts)
