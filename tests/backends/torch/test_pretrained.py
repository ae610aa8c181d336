"""Pretrained models: tiny ones that the tests build, and one real download of each kind."""

import json
import shutil

import numpy as np
import pandas as pd
import peft
import pytest
import torch
import transformers
from PIL import Image

import tff_clientdp as cdp
from tff_clientdp.backends.protocol import Work
from tff_clientdp.backends.torch import lora
from tff_clientdp.backends.torch.shared_pass import ARCHITECTURES, SharedPass
from tff_clientdp.backends.torch.trainer import OneAtATime
from tff_clientdp.cli.main import main
from tff_clientdp.runs.parents import for_pretrained
from tff_clientdp.runs.run_spec import identify
from tff_clientdp.runs.simulation import Simulation
from tff_clientdp.runtime import Cores
from tff_clientdp.tables.pretrained.encoders import ImageEncoder, TextEncoder

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.usefixtures("blank_pictures"),
]
QUIET = cdp.Execution(progress=False)
TEXTS = pd.DataFrame(
    {"id": np.arange(400), "text": [("my lord speaks " * (1 + n % 5))[n % 3 :] for n in range(400)]}
)


def loaded(rows=TEXTS):
    columns = {"client_column": "id", "label_column": "text", "task": "next-token"}
    return cdp.from_table(rows, test=TEXTS[:20], protect_everyone=False, **columns)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_shared_pass_gives_each_client_what_it_gets_alone(
    make_language_model, architecture, monkeypatch
):
    settings = cdp.Settings(
        pretrained=make_language_model(architecture), sampling_rate=1, max_examples=3
    )
    data = for_pretrained(loaded(TEXTS[:13]), [settings])
    with Simulation(data, identify(data, settings), QUIET) as run, Cores() as cores:
        task, cohort = run.model.task, run.cohorts.of_round(0)
        weights = np.random.default_rng(0).normal(0, 0.1, task.size).astype(np.float32)
        together, work = SharedPass(task.new_module(), cores), Work(weights, 1.0, cohort)
        shared = np.array(list(together.updates(task, work)))
        alone = np.array(list(OneAtATime(task, run.algorithm, cores).updates(work)))
        np.testing.assert_allclose(shared, alone, atol=1e-4 * abs(alone).max())
        # Without the first client, every other has another place and other company.
        fewer = work._replace(cohort=cohort.take(np.arange(13) > 0))
        assert np.array_equal(list(together.updates(task, fewer)), shared[1:])
        quick = run.model.scoring.metric_sums(weights, None)
        monkeypatch.setattr(lora, "never_mixes_rows", lambda _: False)
        run.model.scoring.known.clear()
        for name, values in run.model.scoring.metric_sums(weights, None).items():
            np.testing.assert_allclose(quick[name], values, rtol=1e-4)


def test_fine_tuning_learns_and_leaves_an_adapter_that_peft_loads(
    make_language_model, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    base = shutil.copytree(make_language_model(), tmp_path / "place/base")
    TEXTS.to_csv("t.csv", index=False)
    line = (
        f"train --data t.csv --client-column id --label-column text --pretrained {base} --out run"
    )
    line += " --lora-rank 4 --rounds 25 --sampling-rate 0.3 --server-learning-rate 0.05 --seed 0"
    assert main(line.split()) == 0 and "the model before training gets" in capsys.readouterr().out
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert summary["log_loss"] < summary["before"]["log_loss"] - 1 and summary["protects_everyone"]
    assert summary["before"].keys() == {"accuracy", "log_loss", "perplexity"}
    shared = [path for path in (tmp_path / "run").iterdir() if path.is_file()]
    assert not any(b"place/base" in path.read_bytes() for path in shared)
    assert {p.name for p in shared if "model." in p.name} == {
        "model.json",
        "adapter_model.safetensors",
    }

    theirs = transformers.AutoModelForCausalLM.from_pretrained(base)
    theirs, ours = peft.PeftModel.from_pretrained(theirs, "run"), cdp.load_model("run")
    tokens = torch.tensor([[0, *ours.vocabulary.encode("my lord")]])
    loss = theirs(input_ids=tokens, labels=tokens).loss.item()
    assert ours.log_likelihood(["my lord", "x" * 50])[0] == pytest.approx(-7 * loss, rel=1e-4)
    greedy = theirs.generate(input_ids=tokens, max_new_tokens=9, do_sample=False, eos_token_id=None)
    assert ours.continue_text("my lord", 9, 0) == ours.vocabulary.decode(greedy[0, 8:].tolist())

    assert main(line.split()) == 0
    again = line.replace("--out run", "--out next --start-from run").replace(
        "rounds 25", "rounds 1"
    )
    assert main(again.split()) == 0
    assert (
        cdp.load_results("next").summary["before"]["log_loss"] < summary["before"]["log_loss"] - 1
    )
    shutil.rmtree("run/private")
    assert (
        main(["predict", "run", "--prompt", "my"]) == 2 and "not shared" in capsys.readouterr().err
    )
    assert main(["predict", "run", "--prompt", "my", "--pretrained", str(base)]) == 0
    assert 150 < len(capsys.readouterr().out) <= 201


def test_the_audit_finds_about_the_claim(make_language_model):
    settings = cdp.Settings(
        pretrained=make_language_model(), rounds=1, sampling_rate=1, epsilon=4, seed=0
    )
    found = cdp.audit(loaded(TEXTS[:30]), settings, canaries=400, execution=QUIET)
    assert not found.refuted and 3 < found.summary["estimate"] < 5


def test_no_code_and_no_pickle_of_a_model_is_run(make_language_model, tmp_path):
    own = shutil.copytree(make_language_model(), tmp_path / "own")
    config = json.loads((own / "config.json").read_text())
    classes = {"AutoConfig": "code.Config", "AutoModelForCausalLM": "code.Model"}
    (own / "config.json").write_text(
        json.dumps(config | {"model_type": "own", "auto_map": classes})
    )
    (own / "code.py").write_text("raise SystemExit")
    with pytest.raises(cdp.InputError, match="without running code of its own"):
        cdp.train(loaded(), cdp.Settings(pretrained=own))
    (own / "model.safetensors").rename(own / "pytorch_model.bin")
    with pytest.raises(cdp.InputError, match=r"(?s)Couldn't get.*model\.safetensors"):
        cdp.train(loaded(), cdp.Settings(pretrained=own))
    with pytest.raises(cdp.InputError, match="needs texts"):
        cdp.train("digits", cdp.Settings(pretrained=make_language_model()))


@pytest.mark.parametrize(
    ("architecture", "processor", "options"),
    [
        ("dinov2", "BitImageProcessorPil", {"size": {"shortest_edge": 36}, "crop_size": 28}),
        ("resnet", "ConvNextImageProcessorPil", {"size": {"shortest_edge": 28}}),
        ("vit", "ViTImageProcessorPil", {"size": {"height": 28, "width": 28}}),
    ],
)
def test_an_image_encoder_is_preprocessed_and_pooled_as_its_own_library_does(
    tmp_path, architecture, processor, options
):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 7}
    sizes |= {"image_size": 28, "hidden_sizes": [8, 8], "depths": [1, 1], "embedding_size": 8}
    config = transformers.AutoConfig.for_model(architecture, **sizes)
    # A classifier's weights have no pooler for ViT.
    (model := transformers.AutoModelForImageClassification.from_config(config)).save_pretrained(
        tmp_path
    )
    (processor := getattr(transformers, processor)(**options)).save_pretrained(tmp_path)
    image = Image.fromarray(
        np.random.default_rng(0).integers(256, size=(50, 73, 3), dtype=np.uint8)
    )
    image.save(tmp_path / "x.png")
    outputs = model.eval().base_model(**processor(image, return_tensors="pt"))
    pooled = outputs.last_hidden_state[0, 0] if architecture == "vit" else outputs.pooler_output
    expected = torch.nn.functional.normalize(pooled.flatten(), dim=0).detach().numpy()
    found = ImageEncoder.find(tmp_path).of_cells([str(tmp_path / "x.png")])[0]
    np.testing.assert_allclose(found, expected, atol=2e-3)


@pytest.mark.slow
def test_a_real_encoder_gives_the_same_as_safetensors_and_as_onnx():
    names, texts = (
        ("sentence-transformers", "Xenova"),
        ["The king sleeps.", "A fool speaks at dawn."],
    )
    one, other = (TextEncoder.find(f"{name}/all-MiniLM-L6-v2") for name in names)
    assert len(one.pin.commit) == 40 and "1_Pooling/config.json" in one.pin.files
    np.testing.assert_allclose(one.of_cells(texts), other.of_cells(texts), atol=1e-4)


@pytest.mark.slow
def test_a_real_language_model_is_fine_tuned():
    settings = cdp.Settings(
        pretrained="distilbert/distilgpt2", rounds=4, clients_per_round=20, seed=0
    )
    results = cdp.train(loaded(), settings, execution=QUIET)
    assert results.summary["log_loss"] < results.summary["before"]["log_loss"] - 0.1
    assert results.model.continue_text("The capital of France is", 4, 0).isprintable()
