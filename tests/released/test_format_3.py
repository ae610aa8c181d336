"""Folders that commit b2824a6 wrote open, predict and resume."""

import json
import shutil

import pytest

import tff_clientdp as cdp

from . import cases_3

pytestmark = [
    pytest.mark.usefixtures("blank_pictures"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]
EXPECTED = json.loads((cases_3.FORMAT_3 / "expected.json").read_text())


@pytest.fixture
def stored(tmp_path):
    return lambda name: shutil.copytree(cases_3.FORMAT_3 / name, tmp_path / name)


@pytest.mark.parametrize("name", cases_3.STORED)
def test_a_folder_opens_and_its_model_predicts(name, stored, assert_same):
    folder = stored(name)
    assert "The guarantee" in cdp.load_results(folder).statement
    assert_same(cases_3.outcome_of(name, folder), EXPECTED[name])
