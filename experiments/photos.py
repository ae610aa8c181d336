"""Trains on photos, with 1,000 clients of 2 images and public test data, through a frozen encoder.

`--photos` is a folder of CIFAR-10's JPEG files, laid out as train/CLASS/N.jpg and test/CLASS/N.jpg.
The run's test data fits its centre and calibration. The scores come from further images, which
nothing was fitted to. `--validation` scores on spare training images instead.
"""

import contextlib
import io
import warnings
from pathlib import Path

import common
import numpy as np
import pandas as pd
from PIL import Image
from sklearn.linear_model import LogisticRegressionCV

import tff_clientdp as cdp
from tff_clientdp.runs.storage.stored_tables import encode_rows
from tff_clientdp.tables.pretrained.encoders import ImageEncoder

TRAINING, PUBLIC, SCORED = 2000, 300, 500


def listed(folder: Path) -> pd.DataFrame:
    paths = sorted(folder.absolute().glob("*/*.[jp][pn]g"))
    table = pd.DataFrame({"photo": map(str, paths), "label": [path.parent.name for path in paths]})
    return table.iloc[np.random.default_rng(0).permutation(len(table))]


def fashion(source: str, folder: Path) -> Path:
    """Writes some of Fashion-MNIST's images as PNG files."""
    data = cdp.load_data(source)
    sides = {"train": (data.features, data.labels), "test": (data.test_features, data.test_labels)}
    for side, (images, labels) in sides.items() if not folder.exists() else ():
        for number in range(min(TRAINING + PUBLIC if side == "train" else SCORED, len(labels))):
            (path := folder / side / str(labels[number])).mkdir(parents=True, exist_ok=True)
            pixels = (255 * images[number, ..., 0]).round().astype(np.uint8)
            Image.fromarray(pixels).save(path / f"{number}.png")
    return folder


def trials(folder: Path, arguments) -> list[dict]:
    images, count = listed(folder / "train"), 600 if arguments.quick else TRAINING
    seen, public = images[:count].assign(client=np.arange(count) // 2), images[count:][:PUBLIC]
    new = (images[count + PUBLIC :][:300] if arguments.validation else listed(folder / "test"))[
        :SCORED
    ]
    options = {"client_column": "client", "label_column": "label", "image_column": "photo"}
    options |= {"features_in": arguments.runs / "photos", "classes": sorted(set(seen["label"]))}
    encoder = {"image_encoder": arguments.encoder}
    with contextlib.redirect_stderr(io.StringIO()):
        encoded = cdp.from_table(seen, test=public, **options, **encoder)
        ways = {
            "head": (encoded, "auto"),
            "linear": (encoded, "linear"),
            "head, no test data": (cdp.from_table(seen, **options, **encoder), "auto"),
            "scatter on pixels": (cdp.from_table(seen, test=public, **options), "auto"),
        }
        # The central model is fitted to the same features, and the new images only encoded.
        scored = cdp.from_table(
            pd.concat([seen, new.assign(client=-1)]), test=public, **options, **encoder
        )
    features, labels = scored.features[:], scored.labels
    central = LogisticRegressionCV(Cs=4, max_iter=300, cv=3).fit(features[:count], labels[:count])
    known = {
        "commonest": new["label"].value_counts(normalize=True).max(),
        "central": central.score(features[count:], labels[count:]),
    }

    remembering = {"image": ImageEncoder.find(arguments.encoder, options["features_in"])}

    def accuracy(data, model: str, epsilon: float, seed: int) -> float:
        settings = cdp.Settings(model=model, epsilon=epsilon, seed=seed)
        with contextlib.redirect_stderr(io.StringIO()):
            trained = cdp.train(data, settings, execution=cdp.Execution(progress=False)).model
        if trained.encoding is None:
            return np.mean(trained.predict(new).astype(str) == new["label"])
        # `predict` would give the same, but encode the images anew for each model.
        rows = encode_rows(trained.encoding, new, encoders=remembering)
        return np.mean(trained.network.outputs(rows, is_table=True).argmax(1) == labels[count:])

    return [
        {
            "model": name,
            "epsilon": epsilon,
            "seed": seed,
            "accuracy": accuracy(*way, epsilon, seed),
            **known,
        }
        for name, way in ways.items()
        for epsilon in ([8] if arguments.quick else [8, 1])
        for seed in range(1 if arguments.quick else 3)
    ]


def main() -> None:
    options = common.parser(__doc__)
    options.add_argument("--photos", type=Path, help="without it, only Fashion-MNIST is tried")
    options.add_argument("--fashion", default="fashion-mnist", help="or a folder of its IDX files")
    options.add_argument("--encoder", default="facebook/dinov2-small")
    options.add_argument("--validation", action="store_true")
    arguments = common.parse(options)
    warnings.simplefilter("ignore")
    folders = {"CIFAR-10": arguments.photos} if arguments.photos else {}
    if not arguments.validation:
        folders["Fashion-MNIST"] = fashion(arguments.fashion, arguments.runs / "fashion")
    runs = pd.DataFrame(
        {"data": name, **row}
        for name, folder in folders.items()
        for row in trials(folder, arguments)
    )
    grouped = runs.drop(columns="seed").groupby(["data", "model", "epsilon"], sort=False)
    table = grouped.mean().assign(deviation=grouped["accuracy"].std()).reset_index()
    common.save_table(
        table, arguments.results / f"photos{'_validation' * arguments.validation}.csv"
    )


if __name__ == "__main__":
    main()
