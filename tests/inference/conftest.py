import pytest

from mpitrain.audio.synth import write_corpus
from tests.inference.stored import make_model


@pytest.fixture(scope="session")
def voices(tmp_path_factory):
    """A data directory of audio, with utt2spk and trials."""
    folder = tmp_path_factory.mktemp("voices")
    sizes = {"speakers": 2, "utterances": 2, "dev_utterances": 1, "test_speakers": 6, "test_utterances": 8}
    write_corpus(folder, **sizes, seconds=(1.0, 4.0), seed=0)
    return folder / "test"


@pytest.fixture(scope="session")
def xvector(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("xvector") / "model")
