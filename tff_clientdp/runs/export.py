"""Writes a table's model as an ONNX graph, from its raw columns to its prediction.

The graph computes in float64, with standard operators alone. What it can't express is refused.
"""

import re
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tff_clientdp.backends.keras.task import dense_layers, without_curves
from tff_clientdp.errors import InputError
from tff_clientdp.tables import cells
from tff_clientdp.tables.curves import Curves
from tff_clientdp.tables.encoding import Column, Encoding
from tff_clientdp.tables.features import (
    CUT,
    EXCESS_WEIGHT,
    MAX_DEVIATIONS,
    MAX_MAGNITUDE,
    STEPS,
    NumericFeatures,
    TokenFeatures,
    tokens_of,
)
from tff_clientdp.tables.reading import TableSource, read_table
from tff_clientdp.tables.table import Table, listing

_OPSETS, _IR_VERSION = {"": 20, "ai.onnx.ml": 3}, 9
_ACTIVATIONS = {"linear": "Identity", "relu": "Relu", "tanh": "Tanh", "sigmoid": "Sigmoid"}
_KINDS = {"date": "dates", "moment": "dates", "time": "times", "vector": "arrays", "text": "text"}
_SPACE = r"[\s\pZ]"


class _Graph:
    """Calling it adds a node, and returns the name of its output. Numbers become constants."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def __call__(self, operator: str, *inputs: Any, name: str = "", **attributes: Any) -> str:
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        # Columns' names are in lower case, so none can be one of these.
        name = name or f"Node{len(self.nodes)}"
        domain = "ai.onnx.ml" if operator == "LabelEncoder" else ""
        self.nodes.append(helper.make_node(operator, names, [name], domain=domain, **attributes))
        return name

    def doubles(self, values: str) -> str:
        return self("Cast", values, to=TensorProto.DOUBLE)

    def side_by_side(self, columns: Sequence[str]) -> str:
        return self("Concat", *(self("Unsqueeze", each, [1]) for each in columns), axis=1)

    def _constant(self, values: Any) -> str:
        array = np.asarray(values)
        array = array.astype({"f": np.float64, "U": object}.get(array.dtype.kind, array.dtype))
        self.constants.append(numpy_helper.from_array(array, f"Constant{len(self.constants)}"))
        return self.constants[-1].name


def as_onnx(
    encoding: Encoding,
    model: Any,
    labels: np.ndarray,
    target_scale: tuple[float, float],
    categories: TableSource | None,
) -> bytes:
    """`labels` is empty for regression."""
    curves, head = without_curves(model)
    layers = _layers(head)
    hashed = [t.name for c in encoding.columns if (t := _tokens(c)) and t.buckets]
    _check_columns(encoding, hashed if categories is None else [])
    known = read_table(categories, hashed, "the categories") if categories is not None else None
    graph, (kernel, bias, activation) = _Graph(), layers[0]
    rows, from_buckets = _features(graph, encoding, known, kernel)
    width = encoding.width - sum(t.buckets for c in encoding.columns if (t := _tokens(c)))
    outputs = graph("Sum", graph("MatMul", rows, kernel[:width]), *from_buckets, bias)
    if curves:
        weighted = graph("MatMul", _curves(graph, curves, rows), kernel[encoding.width :])
        outputs = graph("Add", outputs, weighted)
    for kernel, bias, following in layers[1:]:
        outputs = graph("Add", graph("MatMul", graph(activation, outputs), kernel), bias)
        activation = following
    if len(labels) == 2 and len(bias) == 1 and activation in ("Identity", "Sigmoid"):
        outputs = graph("Mul", outputs, [0.0, 1.0])
    elif len(labels) and activation != "Identity":
        raise InputError("A classifier can be exported only if it ends in logits or a softmax.")
    results = _results(graph, outputs, activation, labels, target_scale)
    inputs = [
        helper.make_tensor_value_info(
            c.name,
            TensorProto.DOUBLE if isinstance(c, NumericFeatures) else TensorProto.STRING,
            ["N"],
        )
        for c in encoding.columns
    ]
    taken = {each.name for each in inputs} & {each.name for each in results}
    if taken:
        raise InputError(f"The column {listing(taken)} has the name of an output. Rename it.")
    whole = helper.make_model(
        helper.make_graph(graph.nodes, "model", inputs, results, graph.constants),
        producer_name="tff_clientdp",
        producer_version=version("tff-clientdp"),
        opset_imports=[helper.make_opsetid(*each) for each in _OPSETS.items()],
        ir_version=_IR_VERSION,
    )
    return whole.SerializeToString()


def _layers(model: Any) -> list[tuple[np.ndarray, np.ndarray, str]]:
    """Returns each layer's kernel, its bias, and the operator of its activation."""
    if (layers := dense_layers(model)) is None:
        kinds = sorted({type(layer).__name__ for layer in model.layers} - {"Dense", "Flatten"})
        raise InputError(
            "Only a Sequential model of plain Dense layers can be exported, and this one has "
            f"{listing(kinds) or 'other options'}. Serve its model.keras with load_model."
        )
    weights = iter(model.get_weights())
    found: list[tuple[np.ndarray, np.ndarray, str]] = []
    for layer in layers:
        kernel, name = next(weights), layer.activation.__name__
        is_last_softmax = name == "softmax" and len(found) == len(layers) - 1
        if name not in _ACTIVATIONS and not is_last_softmax:
            raise InputError(f"The activation {name} can't be exported. Use relu, tanh or sigmoid.")
        bias = next(weights) if layer.use_bias else np.zeros(kernel.shape[1])
        found.append((kernel, bias, _ACTIVATIONS.get(name, "Identity")))
    return found


def _tokens(column: Column) -> TokenFeatures | None:
    tokens = column.ids if isinstance(column, NumericFeatures) else column
    return tokens if isinstance(tokens, TokenFeatures) else None


def _check_columns(encoding: Encoding, hashed: list[str]) -> None:
    odd = [
        f"{column.name!r} ({_KINDS.get(column.kind, 'text')})"
        for column in encoding.columns
        if column.kind in _KINDS or not isinstance(column, NumericFeatures | TokenFeatures)
    ]
    odd += [
        f"{column.name!r} (words among numbers)"
        for column in encoding.columns
        if isinstance(column, NumericFeatures) and column.ids
        if any(np.isinf(cells.read_number(token, ".")) for token in column.ids.listed)
    ]
    if odd:
        raise InputError(
            f"ONNX can't read the column {', '.join(odd)}. Train on plain numbers or categories "
            "in its place, or leave it out with --ignore-columns."
        )
    if hashed:
        raise InputError(
            f"The rare values of the column {listing(hashed)} are hashed, which ONNX can't do. "
            "List the values that will occur in a table, and give it as --categories "
            "(categories=). They are written into the file, so they must be public."
        )


def _features(
    graph: _Graph, encoding: Encoding, known: Table | None, kernel: np.ndarray
) -> tuple[str, list[str]]:
    """Returns the whitened rows without their buckets, and what each column's buckets add."""
    listed: list[str] = []
    quantities: list[str] = []
    from_buckets = []
    start = encoding.width - sum(t.buckets for c in encoding.columns if (t := _tokens(c)))
    for column in encoding.columns:
        if isinstance(column, NumericFeatures):
            quantities += _quantity(graph, column)
        if tokens := _tokens(column):
            is_number = tokens is not column
            flags = [_is_token(graph, tokens, each, is_number) for each in tokens.listed]
            listed += map(graph.doubles, flags)
            if tokens.buckets and known is not None:
                weights = kernel[start : start + tokens.buckets]
                from_buckets.append(_from_buckets(graph, tokens, is_number, flags, known, weights))
            start += tokens.buckets
    if not listed + quantities:
        first = graph.doubles(graph("Equal", *[encoding.columns[0].name] * 2))
        return graph("Slice", graph.side_by_side([first]), [0], [0], [1]), from_buckets
    width, head = len(listed + quantities), len(encoding.centre)
    centre, whitening = np.pad(encoding.centre, (0, width - head)) / STEPS, np.eye(width)
    whitening[:head, :head] = np.reshape(encoding.whitening, (head, head)) / STEPS
    centred = graph("Sub", graph.side_by_side(listed + quantities), centre)
    return graph("MatMul", centred, whitening), from_buckets


def _is_missing(graph: _Graph, name: str) -> str:
    return graph("Not", graph("LessOrEqual", graph("Abs", name), MAX_MAGNITUDE))


def _quantity(graph: _Graph, column: NumericFeatures) -> list[str]:
    """It follows `NumericFeatures.encode`."""

    def standardised(values: str, mean: float, scale: float, cut: float) -> str:
        scaled = graph("Div", graph("Sub", values, float(mean)), float(scale))
        return graph("Clip", scaled, -float(cut), float(cut))

    missing = _is_missing(graph, column.name)
    scaled = standardised(column.name, column.mean, column.scale, MAX_DEVIATIONS)
    forms = [standardised(scaled, 0, 1, CUT)]
    if bend := column.bend:
        # onnxruntime has no Asinh for doubles.
        near = standardised(column.name, bend.centre, bend.width, 1e150)
        root = graph("Sqrt", graph("Add", graph("Mul", near, near), 1.0))
        bent = graph(
            "Mul", graph("Sign", near), graph("Log", graph("Add", graph("Abs", near), root))
        )
        excess = graph("Mul", graph("Sub", scaled, forms[0]), EXCESS_WEIGHT)
        forms += [standardised(bent, bend.mean, bend.scale, CUT), excess]
    steps = (graph("Round", graph("Mul", form, float(STEPS))) for form in forms)
    forms = [graph("Where", missing, 0.0, graph("Div", each, float(STEPS))) for each in steps]
    return forms + [graph.doubles(missing)] * column.flags_missing


def _is_token(graph: _Graph, column: TokenFeatures, token: str, is_number: bool) -> str:
    """As in training, letter case, spacing and a final full stop don't matter."""
    if is_number:
        number = cells.read_number(token, ".")
        return graph("Equal", column.name, number) if token else _is_missing(graph, column.name)
    spellings = sorted(cells.BLANKS) if not token and column.merges_missing else [token]
    quoted = (re.sub(r"([!-/:-@[-`{-~])", r"\\\1", each) for each in spellings)
    # Case folding spells ß as ss, which the regular expression's own doesn't.
    either = "|".join(quoted).replace(" ", f"{_SPACE}+").replace("ss", "(?:ss|ß)")
    ending = r"(?:\.0+)?\.?" if re.fullmatch(r"-?\d+", token) else r"\.?" * bool(token)
    pattern = f"(?i){_SPACE}*(?:{either}){ending}{_SPACE}*"
    return graph("RegexFullMatch", column.name, pattern=pattern)


def _from_buckets(
    graph: _Graph,
    column: TokenFeatures,
    is_number: bool,
    listed: list[str],
    known: Table,
    kernel: np.ndarray,
) -> str:
    """Returns what the column adds to the first layer: NaN, for a value that wasn't given."""
    read = tokens_of("code" if is_number else column.kind, column.merges_missing)
    tokens = {cells.as_text(cell): read(cell)[0] for cell in known.distinct(column.name)[1]}
    tokens |= {token: token for token in [*tokens.values(), ""]}
    if is_number:
        tokens = {token: token for token in tokens if re.fullmatch(r"(-?\d{1,18})?", token)}
    hashes = [cells.text_hash(token) % column.buckets for token in tokens.values()]
    # Past the tokens' own weights come those of a listed token, and of an unknown one.
    zeros = np.zeros((1, kernel.shape[1]))
    weights = np.concatenate([column.scale * kernel[hashes].astype(float), zeros, zeros + np.nan])
    for place in np.flatnonzero(np.isin(list(tokens.values()), column.listed)):
        weights[place] = 0
    keys = column.name
    if is_number:
        whole = graph("Cast", keys, to=TensorProto.INT64)
        is_whole = graph("Equal", graph.doubles(whole), keys)
        keys = graph("Where", is_whole, graph("Cast", whole, to=TensorProto.STRING), np.array("?"))
    lookup: Any = {"keys_strings": list(tokens), "values_int64s": list(range(len(tokens)))}
    places = graph("LabelEncoder", keys, **lookup, default_int64=len(tokens) + 1)
    places = graph("Where", _is_token(graph, column, "", is_number), list(tokens).index(""), places)
    for is_listed in listed:
        places = graph("Where", is_listed, len(tokens), places)
    return graph("Gather", weights, places)


def _curves(graph: _Graph, curves: Curves, rows: str) -> str:
    ramps = curves.as_ramps()
    whitened = graph("Slice", rows, [0], [len(ramps["slopes"])], [1])
    along = graph("Add", graph("MatMul", whitened, ramps["slopes"]), ramps["offsets"])
    risen = graph("MatMul", graph("Clip", along, 0.0, 1.0), ramps["rises"])
    functions = graph("Add", risen, ramps["first"])
    left, right = (graph("Gather", functions, side, axis=1) for side in (curves.left, curves.right))
    return graph("Mul", graph("Mul", left, right), curves.scales)


def _results(
    graph: _Graph, outputs: str, last: str, labels: np.ndarray, target_scale: tuple[float, float]
) -> list[Any]:
    """Takes the last layer's outputs before its activation."""
    if not len(labels):
        scaled = graph("Mul", graph("Squeeze", graph(last, outputs), [1]), float(target_scale[1]))
        graph("Add", scaled, float(target_scale[0]), name="prediction")
        return [helper.make_tensor_value_info("prediction", TensorProto.DOUBLE, ["N"])]
    graph("Softmax", outputs, name="probabilities")
    graph("Gather", labels, graph("ArgMax", outputs, axis=1, keepdims=0), name="prediction")
    kind = (
        TensorProto.STRING
        if labels.dtype.kind == "U"
        else helper.np_dtype_to_tensor_dtype(labels.dtype)
    )
    return [
        helper.make_tensor_value_info("prediction", kind, ["N"]),
        helper.make_tensor_value_info("probabilities", TensorProto.DOUBLE, ["N", len(labels)]),
    ]
