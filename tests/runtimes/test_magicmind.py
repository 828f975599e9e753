"""MagicMind against a fake of its Python module."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from normcheck import InputError
from support.running import cli, run_one, strict_json

IMAGE = np.arange(96, dtype=np.uint8).reshape(4, 2, 4, 3)
GIVEN = {"image": IMAGE}, {"twice": IMAGE * 2.0}


@pytest.fixture
def model(tmp_path, monkeypatch):
    sdk = Path(__file__).parents[1] / "plugins/fake_sdk"
    monkeypatch.syspath_prepend(sdk)
    monkeypatch.setenv("PYTHONPATH", f"{sdk}{os.pathsep}{os.environ['PYTHONPATH']}")

    def write(name="net_fp16_model", **more):
        (tmp_path / name).write_text(json.dumps({"shape": [4, 2, 4, 3], **more}))
        return tmp_path / name

    return write


def test_runs_on_the_asked_card_and_admits_what_it_cannot_observe(model):
    run = run_one(model(), "magicmind:mlu,index=1", *GIVEN, time=0.02)
    assert (run.outcome, run.log) == ("pass", "MLU 1 is active")
    assert (run.signature.batch_size, run.environment.precision) == (4, None)
    assert "precision" in run.warnings[0]
    assert run_one(model(), "magicmind:mlu", GIVEN[0], {"twice": IMAGE * 3.0}).outcome == "mismatch"


@pytest.mark.parametrize("call", ["deserialize_from_file", "active", "create_i_engine", "enqueue", "sync"])
def test_no_failed_status_is_overlooked(call, model):
    run = run_one(model(fail=call), "magicmind:mlu", *GIVEN)
    assert run.outcome == "unsupported"
    assert f"{call} failed" in run.message


def test_no_card(model, monkeypatch):
    monkeypatch.setenv("FAKE_MLU_COUNT", "0")
    assert run_one(model(), "magicmind:mlu", *GIVEN).outcome == "unavailable"


def test_bad_input(model):
    with pytest.raises(InputError, match="no reference"):
        run_one(model(), "magicmind:mlu")
    with pytest.raises(InputError, match=r"uint8\[4,2,4,3\]"):
        run_one(model(), "magicmind:mlu", {"image": IMAGE[:1]}, GIVEN[1])
    with pytest.raises(InputError, match=r"\.cambricon offline model"):
        run_one(model("old.cambricon"), "magicmind:mlu", *GIVEN)
    assert run_one(model(), "magicmind:mlu", checks=[]).outcome == "measured"


def test_inspect_asks_the_runtime(model):
    found = strict_json(cli("inspect", model("net.magicmind"), "--json", "-").stdout)
    assert found["batch_size"] == 4
    assert found["inputs"] == [{"name": "image", "dtype": "uint8", "shape": [4, 2, 4, 3], "layout": None}]
    assert cli("inspect", model("net.magicmind"), "--declare-input", "image=uint8[1,2,4,3]").returncode == 1
    assert cli("inspect", model("net.magicmind"), FAKE_MLU_COUNT="0").returncode == 3
