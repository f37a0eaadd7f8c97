import json

import pytest

from mpitrain.audio.synth import write_corpus
from tests.sharing import once
from tests.survival.runs import CONFIG


@once
def voices(folder):
    write_corpus(folder, speakers=12, utterances=4, test_speakers=8, test_utterances=2, seconds=(0.8, 1.2))


@pytest.fixture
def new_folder(voices, tmp_path_factory):
    """Makes folders that hold a config.yaml, whose run goes to run/ there."""

    def make():
        folder = tmp_path_factory.mktemp("job")
        data = {"train": str(voices / "train"), "dev": str(voices / "dev"), "residency": "stream"}
        (folder / "config.yaml").write_text(json.dumps(CONFIG | {"data": data}))
        return folder

    return make


@pytest.fixture
def folder(new_folder):
    return new_folder()
