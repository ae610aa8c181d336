"""A user's code reaches a process that lacks its files."""

import pickle
import shutil
import subprocess
import sys
import threading

import pytest

import tff_clientdp as cdp
from tff_clientdp.cluster.payload import Payload
from tff_clientdp.user_code import from_file

pytest.importorskip("ray")

PROJECT = {
    "rule.py": "def answer():\n    import json\n    from kit.deep import sums\n    return sums.ALL",
    "kit/__init__.py": "ONE = 1",
    "kit/two.py": "TWO = 2",
    "kit/deep/sums.py": "from .. import ONE, two\nimport plain\nALL = ONE + two.TWO + plain.FOUR",
    "kit/unused.py": "",
    "plain.py": "FOUR = 4",
}


def test_what_a_file_imports_travels_with_it_and_nothing_else(tmp_path):
    for name, text in PROJECT.items():
        (path := tmp_path / "driver" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    sys.path.append(str(tmp_path / "driver"))
    try:
        payload = Payload.of(from_file(f"{tmp_path}/driver/rule.py:answer", "model", "function"))
    finally:
        sys.path.pop()
    assert set(payload.sources.texts) == {
        str(tmp_path / "driver" / name) for name in PROJECT if name != "kit/unused.py"
    }
    shutil.rmtree(tmp_path / "driver")
    (tmp_path / "plain.py").write_text("FOUR = 'an old copy on the node'")
    node = [sys.executable, "-c", "import pickle; print(pickle.load(open(0, 'rb')).open()())"]
    done = subprocess.run(node, input=pickle.dumps(payload), cwd=tmp_path, capture_output=True)
    assert done.stdout.strip() == b"7", done.stderr


def test_what_cannot_travel_is_refused():
    lock = threading.Lock()
    with pytest.raises(cdp.InputError, match=r"can't be sent.*lock"):
        Payload.of(lambda: lock)
