"""What cannot run is refused when nothing but the models' configs has been downloaded."""

import json
from pathlib import Path

import huggingface_hub
import pytest

from real_hpc.core.errors import UserError
from real_hpc.core.files import read_json, write_json
from real_hpc.launchers.preflight import hub
from tests.support.models import CONFIGS
from tests.support.runs import prepare, tiny

WRAPPER = {"model_type": "gemma3", **CONFIGS["gemma3"][1]}


@pytest.fixture
def refusal(assets, tmp_path, monkeypatch):
    """Gives the error of a launch in which `some/model` has the given keys, and `good/model` can run."""

    def download(name, allow_patterns, **_):
        assert set(allow_patterns) <= {"config.json", "adapter_config.json"}
        return str(tmp_path / "hub" / name)

    def launch(keys, *overrides):
        config = read_json(assets / "actor/config.json")
        for name, own in {"good/model": config, "some/model": config | keys}.items():
            (tmp_path / "hub" / name).mkdir(parents=True)
            write_json(tmp_path / "hub" / name / "config.json", own)
        with pytest.raises(UserError) as raised:
            prepare(tmp_path / "run", [*tiny(assets), "actor.path=good/model", *overrides])
        return str(raised.value)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(hub, "_commits", {})
    return launch


@pytest.mark.parametrize(
    "role, keys, message",
    [
        ("actor", {"model_type": "falcon"}, "model_type=falcon is not supported"),
        ("critic", {"model_type": "llava", "vision_config": {}}, "model_type=llava, a model of images,"),
        ("reference", {"quantization_config": {"quant_method": "awq"}}, "quantization_config with awq"),
        ("actor", {"compression_config": {"format": "float-quantized"}}, "compression_config"),
        ("reward", {"model_type": "bert", "quantization": {"bits": 4}}, "it is quantised"),
        ("reward", {"model_type": "falcon"}, "model_type=falcon is not one of"),
        ("actor", {"hidden_act": "mish"}, "hidden_act=mish"),
    ],
)
def test_a_model_is_refused_by_name(role, keys, message, refusal):
    error = refusal(keys, f"{role}.path=some/model")
    assert error.startswith(f"{role}.path=some/model: ") and message in error


@pytest.mark.parametrize(
    "keys, row, message",
    [
        ({}, {"prompt": "<image>Who?", "images": ["a.png"]}, "refers to <image>"),
        ({}, {"prompt": [{"role": "user", "content": [{"type": "image"}]}]}, "content that is not text"),
        (WRAPPER, {"prompt": "Who?", "image": "a.png"}, "the column image cannot be read"),
    ],
)
def test_an_image_is_refused_with_its_row(keys, row, message, refusal):
    Path("rows.jsonl").write_text(json.dumps({"prompt": "w5"}) + "\n" + json.dumps(row))
    error = refusal(keys, "actor.path=some/model", "data.path=rows.jsonl")
    assert "rows.jsonl, line 2: " in error and message in error
