import os
from pathlib import Path

import pytest
import transformers

from real_hpc.core.files import write_json
from tests.support.models import save_model
from tests.support.pages import SMOLLM2
from tests.support.runs import ROOT

# The family of each model's stand-in.
STAND_INS = {
    SMOLLM2: "llama",
    "Qwen/Qwen2.5-0.5B-Instruct": "llama",
    "Qwen/Qwen3-8B": "llama",
    "meta-llama/Llama-3.1-8B-Instruct": "llama",
    "yuhuili/EAGLE3-LLaMA3.1-Instruct-8B": "llama",
    "ibm-granite/granite-3.1-1b-a400m-instruct": "granitemoe",
}


@pytest.fixture(scope="session")
def stand_ins(tmp_path_factory):
    """Tiny random models with a real tokenizer, so that the docs' length limits mean what they say."""
    root = tmp_path_factory.mktemp("stand-ins")
    for name, family in STAND_INS.items():
        tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
        if name != SMOLLM2:  # SmolLM2's own template has no tools.
            tokenizer.chat_template = (ROOT / "real_hpc/data/embedded/hermes.jinja").read_text()
        sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 8192, "num_hidden_layers": 1}
        save_model(root / name, family, **sizes)
        tokenizer.save_pretrained(root / name)
        write_json(root / name / "generation_config.json", {"eos_token_id": tokenizer.eos_token_id})
    return root


@pytest.fixture
def tiny_hub(stand_ins):
    """A folder of a model's name takes the Hub's place, so commands and examples keep the names they show."""
    for owner in stand_ins.iterdir():
        Path(owner.name).symlink_to(owner)


@pytest.fixture
def home(tmp_path_factory, monkeypatch):
    """The tests share one home, and so its profiles. The Hub's downloads stay where they were."""
    folder = tmp_path_factory.getbasetemp() / "home"
    folder.mkdir(exist_ok=True)
    monkeypatch.setenv("HF_HOME", os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")))
    monkeypatch.setenv("HOME", str(folder))
    return folder
