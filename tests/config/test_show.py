import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from mpitrain.config.keys import all_keys, section_of
from mpitrain.config.load import load_config, load_template
from mpitrain.config.schema import Config
from mpitrain.config.show import dump_config
from mpitrain.errors import InputError
from tests.launch import mpitrain

TEXT = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\ufffd"), min_size=1)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(text=TEXT.filter(lambda text: not text.startswith("~/")), rate=st.floats(1e-12, 1e20))
@example(text="007", rate=1e-5)
@example(text="NuLl", rate=1e16)
@example(text="“a”\t\u00a0'b' \"c: #d\n", rate=1.0)
def test_a_dumped_config_loads_back_here_and_in_plain_yaml(tmp_path_factory, text, rate):
    config = Config(
        run_dir=text,
        data={"train": "t", "base_vectors": [text, "b"]},
        optim={"lr": rate},
        batch={"frames": (100, 200)},
        augment={"noise": {"source": "musan/noise"}},
    )
    path = tmp_path_factory.getbasetemp() / "dumped.yaml"
    path.write_bytes(dump_config(config).encode())
    assert load_config(path) == config
    assert yaml.safe_load(path.read_bytes()) == config.model_dump(mode="json")


def test_every_key_has_its_comment_above_it():
    text = " ".join(dump_config(load_template(None)).replace("# ", "").split())
    for key, field in all_keys().items():
        if not section_of(field):
            assert field.description, f"{key} has no docstring"
            assert " ".join(field.description.split()) in text
    assert "Segments in the global batch; with an asynchronous strategy, in each worker's. size: 64" in text


def test_without_a_file_the_command_prints_a_template_that_must_be_filled_in(tmp_path):
    result = mpitrain("config", "batch.size=10", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "tensorflow" not in result.stderr
    path = tmp_path / "c.yaml"
    path.write_text(result.stdout)
    with pytest.raises(InputError, match="run_dir is required"):
        load_config(path)
    assert dump_config(load_template(path)) == result.stdout
    expected = Config(run_dir="r", data={"train": "t"}, batch={"size": 10})
    assert load_config(path, ["run_dir=r", "data.train=t"]) == expected
