"""A user's table as a population of clients."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tff_clientdp.data import schemas
from tff_clientdp.data.arrays import holds_text
from tff_clientdp.data.clients import (
    DEALT,
    Examples,
    TestOrigin,
    deal,
    group_rows,
    hold_out_rows,
    warn_of_overlap,
)
from tff_clientdp.data.photos import (
    USUAL_SIDE,
    check_photo_options,
    check_photos_exist,
    only_pixels,
)
from tff_clientdp.data.population import FederatedData, Subject
from tff_clientdp.data.records import ProtectedData, Records
from tff_clientdp.data.schemas import TASK, ArraySchema, Schema, TableSchema
from tff_clientdp.data.sites import (
    at_declared_sites,
    by_site,
    check_declared,
    check_notation,
    declared_sites,
    warn_of_shared_clients,
)
from tff_clientdp.errors import InputError, check_switch
from tff_clientdp.privacy.mechanisms.sites import Sites
from tff_clientdp.tables import cells
from tff_clientdp.tables.cells import check_notations
from tff_clientdp.tables.declared import Declared, Options, PublicSource, read_declared
from tff_clientdp.tables.labels import Labels, given_classes
from tff_clientdp.tables.pretrained.encoders import Encoders, ImageEncoder, Pixels, TextEncoder
from tff_clientdp.tables.reading import TableSource, is_photo_folder, read_table, table_files
from tff_clientdp.tables.reading.json_formats import CHARACTERS, LEAF_LABEL
from tff_clientdp.tables.reading.source import unpacked_name
from tff_clientdp.tables.table import CLASS_COLUMN, PHOTO_COLUMN, Table, listing, not_private, warn

_NO_TEST_IDS = (
    "The test data has no client column, so each of its rows counts as a client in deciding which "
    "categories and labels are common enough to share. Add the column if it has clients."
)

_USUAL_LABELS = {".json": LEAF_LABEL, ".h5": "label", ".hdf5": "label"}
_IMAGE_PATH = r"(?i)\.(jpe?g|png|bmp|gif|tiff?|webp)\s*$"
_ROWS_TO_INSPECT = 2000


def from_table(
    table: TableSource,
    *,
    client_column: str | None = None,
    label_column: str | None = None,
    group_column: str | None = None,
    site_column: str | None = None,
    sites: Iterable[str] = (),
    clients: int | None = None,
    test: TableSource | None = None,
    test_fraction: float = 0.2,
    task: str | None = None,
    classes: Iterable[object] | None = None,
    categorical_columns: Iterable[str] = (),
    numeric_columns: Iterable[str] = (),
    text_columns: Iterable[str] = (),
    text_encoder: str | Path | None = None,
    image_column: str | None = None,
    image_encoder: str | Path | None = None,
    image_size: int | None = None,
    features_in: str | Path | None = None,
    ignore_columns: Iterable[str] = (),
    public_columns: Iterable[str] = (),
    decimal: str | None = None,
    date_order: str | None = None,
    encoding: str | None = None,
    tokens: str | None = None,
    protect_everyone: bool = True,
    public: PublicSource | None = None,
) -> FederatedData | ProtectedData:
    """Makes a client of each id in a table, and features of its other columns.

    Args:
        table: A CSV, TSV, Parquet, xlsx, JSON Lines, LEAF or TFF HDF5 file, a folder of them, a
            DataFrame, or a folder laid out as CLIENT/CLASS/photo.jpg. Where
            all features are arrays in cells, the model gets them as they are.
        client_column: Says whose record each row is. It is never a feature. Without it, each file
            of a folder is a client, and so is each that a LEAF or HDF5 file lists.
        label_column: What the model predicts. LEAF's is "y", and that of HDF5 "label".
        group_column: Also gives the scores for each of this column's commonest values, within
            the same budget. It stays a feature, unless it is ignored.
        site_column: Simulates training across sites, by this column, which is no feature.
            Without a client column, each site is one client.
        sites: With that, the sites' names. They are public, and other rows are left out.
        clients: For a table with no ids, how many simulated clients its rows are dealt to.
        test: Public rows, to test on and to fit the encoding to.
        test_fraction: Without test data, the share of clients who give the scores and don't
            train. By default 0.2.
        task: "classification" or "regression". By default the labels decide. "next-token"
            models the text in the label column, and the classes are then a public vocabulary.
        classes: The labels, in order. They are public. By default those that many clients hold.
        categorical_columns: Columns to read as categories or ids, whatever they look like.
        numeric_columns: Columns to read only as quantities, though they look like ids.
        text_columns: Columns to read as words.
        text_encoder: A pretrained sentence encoder for the text columns, in place of their words:
            a name on Hugging Face, or a folder.
        image_column: Holds paths of JPEG or PNG files, relative to the table.
        image_encoder: A frozen pretrained encoder for those photos, in place of their pixels: a
            name on Hugging Face, or a folder.
        image_size: Without an encoder, the side in pixels that a photo's central square is
            resized to. By default 32.
        features_in: A folder under whose private/ the features of texts and photos are kept, so
            that several runs compute them once. By default the run's own.
        ignore_columns: Columns that are not features.
        public_columns: Columns whose test values may be shared, however few clients hold them.
        decimal: The decimal mark, "." or ",". By default the training cells decide.
        date_order: "dmy" or "mdy", for dates like 01/02/2024. By default the training cells
            decide.
        encoding: That of text files, such as cp1252. By default UTF-8.
        tokens: What a language model reads: "characters" (the default) or "words".
        protect_everyone: On by default. If it is off, the
            held-out clients and the number of clients are public.
        public: Facts about the columns that are public, as a JSON file or a dict.

    Returns:
        Without public test data, the table is only split into rows. A run then learns the encoding
        and the scores within its own budget.
    """
    check_switch("protect_everyone", protect_everyone)
    if task == schemas.TASK and label_column is None and len(texts := _names(text_columns)) == 1:
        label_column = texts[0]
    if text_encoder is not None and task == schemas.TASK:
        raise InputError("A language model reads its own tokens. Leave out the text encoder.")
    if tokens is not None and task != schemas.TASK:
        raise InputError(f"tokens is for the task {schemas.TASK}.")
    client = None if client_column is None else cells.fold(client_column)
    label = _label(table, label_column)
    categorical, numeric, text = map(_names, (categorical_columns, numeric_columns, text_columns))
    ignored, shared = _names(ignore_columns), _names(public_columns)
    _check_table_options(client, label, clients, decimal, date_order)
    _check_apart(table, test)
    roles = {"the label": [label], "categorical": categorical}
    _check_roles(roles | {"numeric": numeric, "text": text}, ignored)
    site = None if site_column is None else cells.fold(site_column)
    if (places := declared_sites(sites, site)) and (clients is not None or not protect_everyone):
        raise InputError(
            "Sites protect everyone, by real ids. Leave out --no-protect-everyone and --clients."
        )
    needed = [name for name in (site, client) if name is not None] + [label]
    if len(set(needed)) < len(needed):
        raise InputError("The site, the client and the label must each be a column of their own.")
    # Real sites must read their tables alike, whatever format each one has.
    is_real_site, groups = bool(places and places.own), _names(group_column or ())
    photos = _names(image_column or [PHOTO_COLUMN] * is_photo_folder(table))
    check_photo_options(
        photos,
        image_encoder,
        image_size,
        [*needed, *categorical, *numeric, *text, *ignored, *groups],
        task,
    )
    named = [*categorical, *numeric, *text, *ignored, *shared, *photos]
    kept_in = None if features_in is None else Path(features_in).expanduser()
    with not_private():
        how: Any = {"encoding": encoding, "lenient": protect_everyone, "named": [*named, *groups]}
        rows = read_table(table, needed, client=client, **how)
        rows.require([*named, *groups])
        names = sorted(set(rows.columns) - {*needed, *ignored})
        vectors = _checked_columns(rows, [] if task == TASK else names, needed, named)
        if is_real_site and task != TASK:
            check_notation(rows, sorted({*names, label} - {*categorical, *text, *photos}), decimal)
    arrays = dict.fromkeys(names, "characters" if rows.has_windows else "numbers")
    arrays = arrays if vectors == names else {}
    if photos and image_encoder is None:
        arrays = only_pixels(rows, photos[0], names, image_size or USUAL_SIDE)
    if photos:
        check_photos_exist(rows, photos[0])
    if groups and (arrays or task == TASK or groups == [client] or rows.holds_arrays(*groups)):
        raise InputError(
            "--group-column (group_column=) needs a table of plain columns, and one of them that "
            "isn't the client column."
        )
    classes = CHARACTERS if rows.has_windows and classes is None and task != TASK else classes
    options = Options(
        label,
        task,
        given_classes(classes),
        features=names,
        categorical=categorical,
        numeric=numeric,
        text=text,
        typed_categorical=[] if is_real_site else sorted(rows.categorical.intersection(names)),
        public=shared,
        decimal=decimal,
        date_order=date_order,
        vectors=vectors,
        group=min(groups, default=None),
        image=min(photos, default=None),
    )
    name = "table" if isinstance(table, pd.DataFrame) else Path(table).absolute().name
    # The sites' files have names of their own, and all must write one statement.
    name = "the sites' tables" if is_real_site else name
    schema: Schema
    if task == schemas.TASK:
        if public is not None:
            raise InputError("A language model's public vocabulary is given as the classes.")
        declared = Declared(classes=options.classes)
        schema = schemas.TextSchema(label, tokens or "characters", options.classes)
    else:
        if not names:
            raise InputError(f"{rows.name} needs a column besides the client and the label.")
        declared = read_declared(public, options)
        sources = {TextEncoder: text_encoder, ImageEncoder: image_encoder}
        encoders: Encoders = {
            e.kind: e.find(at, kept_in) for e, at in sources.items() if at is not None
        }
        schema = TableSchema(options, declared, encoders, rows.typed and not is_real_site)
        if arrays:
            options = replace(options, classes=declared.classes, features=[], vectors=[])
            pixels = Pixels(image_size or USUAL_SIDE, folder=kept_in) if photos else None
            schema = ArraySchema(options, 0, columns=arrays, pixels=pixels)
    is_text, has_test = task == schemas.TASK, test is not None or not protect_everyone
    are_sites = places is not None and client is None
    if places and not has_test:
        check_declared(schema)
    subject = Subject(
        "all the rows of one site" if are_sites else _who(rows, client, clients),
        f"the {'next token of the text in the ' * is_text}column {label!r}",
        declared.in_words(options, test is not None),
    )
    tested, origin = None, TestOrigin()
    if clients is not None and test is None and not protect_everyone:
        rows, tested, origin = hold_out_rows(rows.without_empty_rows(), test_fraction)
    with not_private():
        if places:
            examples = _at_sites(rows, client, places, site)
        else:
            examples = _grouped(rows, client, clients, protect_everyone)
    del rows  # Splitting copies them.
    # Dealt clients are as many as the user said.
    hides_count = protect_everyone and clients is None and not are_sites
    facts = places.facts if places else (DEALT,) * (clients is not None)
    is_frame = isinstance(table, pd.DataFrame) and not is_real_site
    as_text = is_frame and holds_text(examples.rows, label)
    if not has_test:
        if shared:
            unused = "public_columns is not used, as there is no test data. Declare them in public."
            warnings.warn(unused, stacklevel=2)
        _check_classes(examples, label, None if is_text else declared.classes)
        return ProtectedData(
            name,
            examples,
            schema,
            subject,
            hides_count,
            facts,
            as_text,
            sites=places,
            features_in=kept_in,
            test_fraction=0.0 if are_sites else test_fraction,
        )
    if test is not None:
        wanted = [label] if is_text else [*names, label, *groups]
        given = read_table(
            test, wanted, "the test data", client, encoding=None if is_real_site else encoding
        )
        tested = _test_examples(given, client)
        if clients is None and tested.has_ids:
            warn_of_overlap(examples.ids, tested.ids)
        elif clients is None:
            origin = TestOrigin(notices=(_NO_TEST_IDS,))
    elif tested is None:
        examples, tested, origin = examples.split(test_fraction)
    if client is None and tested.has_ids and isinstance(schema, TableSchema):
        kept = [name for name in names if not _repeats_ids(tested, name)]
        schema = replace(schema, options=replace(options, features=kept))
    records = Records(name, examples, schema, subject, hides_count, facts, as_text, sites=places)
    return records.beside(tested, origin, lenient=protect_everyone)


def _names(columns: Iterable[str]) -> list[str]:
    return sorted(map(cells.fold, [columns] if isinstance(columns, str) else columns or ()))


def _label(table: TableSource, label_column: str | None) -> str:
    if label_column is not None:
        return cells.fold(label_column)
    if is_photo_folder(table):
        return CLASS_COLUMN
    paths = table_files(Path(table).expanduser()) if isinstance(table, str | Path) else []
    endings = {unpacked_name(path).suffix.lower() for path in paths}
    if usual := [_USUAL_LABELS[ending] for ending in sorted(endings & _USUAL_LABELS.keys())]:
        return usual[0]
    raise InputError("Name the column to predict with --label-column (label_column=).")


def _check_table_options(
    client: str | None, label: str, clients: int | None, decimal: str | None, date_order: str | None
) -> None:
    if client == label:
        raise InputError(f"The client column and the label column are both {client!r}.")
    if client is not None and clients is not None:
        raise InputError(
            "--clients (clients=) deals out a table that has no ids. Leave it out, as the clients "
            "come from --client-column."
        )
    check_notations(decimal, date_order)


def _check_roles(roles: Mapping[str, Sequence[str]], ignored: list[str]) -> None:
    for role, names in roles.items():
        if both := sorted(name for name in ignored if name in names):
            raise InputError(
                f"The column {listing(both)} is named as {role}, and also in --ignore-columns "
                "(ignore_columns=). Name it only once."
            )


def _check_apart(table: TableSource, test: TableSource | None) -> None:
    if isinstance(table, str | Path) and isinstance(test, str | Path):
        folder, file = (Path(source).expanduser().resolve() for source in (table, test))
        if file.parent == folder and file.is_file():
            raise InputError(f"{test} would also be read as a client. Move it out of {table}.")


def _checked_columns(
    rows: Table, names: list[str], needed: list[str], named: list[str]
) -> list[str]:
    """Returns the features that are arrays. It refuses or names what would mislead a model."""
    for name in filter(rows.holds_arrays, needed):
        raise InputError(
            f"The column {name!r} must hold one value a row. For several labels, use from_arrays."
        )
    vectors, label = list(filter(rows.holds_arrays, names)), needed[-1]
    for name in vectors:
        rows.arrays(name)
    some = rows.take(np.arange(len(rows)) % (len(rows) // _ROWS_TO_INSPECT + 1) == 0)
    labels, classes = some.distinct(label)
    for name in (each for each in names if each not in {*vectors, *named}):
        if not some.holds_numbers(name) and some.matches(name, _IMAGE_PATH).mean() > 0.5:
            raise InputError(
                f"The column {name!r} holds paths of images, and a model would learn only from the "
                "words in them. To open them, name it in --image-column (image_column=). Or name "
                "it in --ignore-columns or --text-columns."
            )
        codes, values = some.distinct(name)
        is_paired = len(set(zip(codes, labels, strict=True))) == len(values) == len(classes) > 1
        is_copy = np.array_equal(
            *(np.array(x, object)[y] for x, y in ((values, codes), (classes, labels)))
        )
        if is_paired and (is_copy or len(some) > 10 * len(values)):
            warn(
                f"The column {name!r} repeats the label, so the scores will say nothing. Leave it "
                "out with --ignore-columns (ignore_columns=)."
            )
    return vectors


def _who(rows: Table, client: str | None, clients: int | None) -> str:
    if clients is not None:
        if rows.clients:
            raise InputError(f"{rows.name} has its own clients. Leave out --clients (clients=).")
        return "the rows that were dealt to one simulated client"
    if client is not None:
        return f"all the rows that share a value of the column {client!r}"
    if not rows.clients:
        raise InputError(
            f"Say whose each row of {rows.name} is, with --client-column (client_column=). If it "
            "has no ids, deal its rows to N simulated clients with --clients N (clients=)."
        )
    return "all the rows of one file in the folder, or of one client that the file lists"


def _grouped(rows: Table, client: str | None, clients: int | None, lenient: bool) -> Examples:
    if client is not None or clients is not None:
        rows = rows.without_empty_rows()  # pandas reads a file's empty rows as NaN.
    return group_rows(rows, client, lenient) if clients is None else deal(rows, clients)


def _at_sites(rows: Table, client: str | None, sites: Sites, column: str | None) -> Examples:
    if client is None and rows.clients:
        raise InputError(
            f"{rows.name} lists clients of its own. Across sites, give one table with a "
            "--client-column, or without one to make each site a client."
        )
    rows = at_declared_sites(rows.without_empty_rows(), sites, column)
    if client is None:
        return by_site(rows, sites, column)
    warn_of_shared_clients(examples := group_rows(rows, client, lenient=True), sites, column)
    return examples


def _check_classes(examples: Examples, label: str, classes: list[str] | None) -> None:
    """A slip in the declared classes is refused before it can cost any privacy."""
    if classes and Labels(label, tuple(classes)).are_unknown(examples.rows).all():
        raise InputError(
            f"No label in {examples.rows.name} is among the classes {listing(classes)}."
        )


def _test_examples(rows: Table, client: str | None) -> Examples:
    if client is not None and client in rows.columns:
        owners, ids = rows.distinct(client)
        return Examples(rows, ids, owners)
    return group_rows(rows, None) if rows.clients else Examples.without_ids(rows)


def _repeats_ids(test: Examples, column: str) -> bool:
    """Whether a column only repeats the names of a folder's files. The test data alone decides."""
    codes, distinct = test.rows.distinct(column)
    if len(distinct) > len(test.ids):
        return False
    names, ids = (np.array([*map(cells.category, c)], object) for c in (distinct, test.ids))
    return bool((names[codes] == ids[test.owners]).all())
