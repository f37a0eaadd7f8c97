import json
import re
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpitrain.config.keys import all_keys, scalar_types
from mpitrain.config.load import load_config
from mpitrain.config.schema import Config
from mpitrain.errors import InputError
from tests.launch import mpitrain

CLEAN = """\
run_dir: runs/été
data:
  train: data/train  # où
batch:
  size: 32
  frames: [100, 300]
optim:
  lr: 0.001
  nesterov: false
"""
VALUES = {
    "run_dir": "runs/été",
    "data": {"train": "data/train"},
    "batch": {"size": 32, "frames": (100, 300)},
    "optim": {"lr": 0.001, "nesterov": False},
}
START = "run_dir: r\ndata: {train: t}\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(content, *overrides):
        (tmp_path / "c.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config("c.yaml", overrides)

    return load


FORMS = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without bom": CLEAN.encode("utf-16-be"),
    "cp1252 comment": CLEAN.encode().replace("où".encode(), "où".encode("cp1252")),
    "cr": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace("  ", "\t").replace(": ", ":\t").replace("\n", "\t\n"),
    "no-break spaces": CLEAN.replace(" ", "\u00a0"),
    "end-of-file mark": CLEAN + "\x1a",
    "document marks": f"---\n{CLEAN}---\n",
    "markdown fence": f"```yaml\n{CLEAN}```\n",
    "exponent": CLEAN.replace("0.001", "1e-3").replace("32", "3.2E1"),
    "leading zero": CLEAN.replace("32", "032"),
    "quoted": CLEAN.replace("0.001", "'1e-3'").replace("false", '"No"'),
    "float tag": CLEAN.replace("0.001", "!!float 1e-3"),
    "dotted": CLEAN.replace("  size: 32\n", "") + "batch.size: 32\n",
    "empty section": CLEAN + "loss:\n  # dplda: {weight: 1}\n",
    "merge": CLEAN.replace("  size: 32\n", "  size: 32\n  <<: {size: 8}\n"),
    "json": json.dumps(VALUES, indent="\t"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_people_save_it_gives_the_clean_result(load, form):
    assert load(FORMS[form]) == Config(**VALUES)


@pytest.mark.parametrize("text", ["007", "1e3", "1.10", "2024-01-02", "no", "12:30", "0x10", "a#b"])
def test_text_stays_text(load, text):
    assert load(f"run_dir: {text}\ndata: {{train: t}}").run_dir == text
    assert load(START, f"run_dir={text}").run_dir == text


def test_overrides_apply_in_order_and_keep_the_rest_of_a_section(load, monkeypatch):
    monkeypatch.setenv("HOME", "/home/u")
    config = load(
        CLEAN + "train: {steps: oops}",
        *("batch.size=8", "batch.size=16", "optim={clip: null}", "train.steps=1_000", "data.dev=~/dev"),
        *("run_dir=[a]: lr=1 #2", "data.base_vectors=a.scp", "augment.speeds=[0.9,1.1]"),
    )
    assert (config.batch.size, config.batch.frames, config.train.steps) == (16, (100, 300), 1000)
    assert (config.optim.clip, config.optim.lr, config.augment.speeds) == (None, 0.001, (0.9, 1.1))
    assert (config.run_dir, config.data.dev) == ("[a]: lr=1 #2", "/home/u/dev")
    assert config.data.base_vectors == ("a.scp",)
    assert load_config(None, ["run_dir=r", "data.train=t"]) == Config(run_dir="r", data={"train": "t"})


BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 30)
)


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ("batch:\n  sise: 3", "4: unknown key 'batch.sise'. Did you mean 'batch.size'?"),
        ("lr: 1", "3: unknown key 'lr'. Did you mean 'optim.lr'?"),
        ("batch_size: 4", "3: unknown key 'batch_size'. Did you mean 'batch.size'?"),
        ("Train:\n  steps: 3", "3: unknown key 'Train'. Did you mean 'train'?"),
        ("qqq: 3", "3: unknown key 'qqq'. `mpitrain config` lists"),
        ("batch:\n  size: 4\n  size: 4", "5: 'batch.size' is given twice, first at c.yaml:4"),
        ("batch: {size: 4}\nbatch: {frames: 9}", "4: 'batch' is given twice, first at c.yaml:3"),
        ("batch.size: 4\nbatch:\n  size: 8", "5: 'batch.size' is given twice, first at c.yaml:3"),
        ("seed: true", "3: seed: 'true' is not allowed. Give a whole number."),
        ("seed: 1.5", "3: seed: 1.5 is not allowed"),
        ("seed:", "3: seed: the value is missing"),
        ("optim: {lr: .nan}", "3: optim.lr: '.nan' is not allowed. Give a number or null."),
        ("optim: {lr: 1e999}", "3: optim.lr: inf is not allowed"),
        (
            "optim.lr: 0,001",
            "3: optim.lr: '0,001' is not allowed. Give a number or null. Write numbers with a",
        ),
        ("optim.lr: -1", "3: optim.lr: -1 is out of range. It must be above 0."),
        (
            "optim.name: Adam",
            "3: optim.name: 'Adam' is not allowed. Give sgd or adamw. Did you mean 'adamw'?",
        ),
        ("batch.frames: [1, 2, 3]", "3: batch.frames: [1, 2, 3] is not allowed"),
        ("seed: 1\nbatch.size: 7", "4: batch.per_speaker: 2 does not divide batch.size"),
        ("seed: 1\noptim.schedule: plateau", "4: optim.schedule: plateau follows"),
        ("features:\n  bins: 40\n  low_hz: 9000", "5: features"),
        ("model: ecapa", "3: 'model' is a section, not a value. Set its keys: model.name"),
        ("batch:\n  size:32", "4: expected `key: value` lines under 'batch', with a space after the colon"),
        ("train.init: a\n  b", "3: train.init: the value runs on into the next line"),
        ("train.init: “a”", "3: train.init: typographic quotes"),
        ('train.init: "a\\0"', "3: train.init: the value is not UTF-8"),
        ('train.init: "C:\\Users"', "3: not valid YAML"),
        ("train.init: 'a\nseed: 1\n", "3: not valid YAML"),
        ("batch.frames: [1, 2\nseed: 1\n", "3: not valid YAML"),
        ("batch:\n  size: 4\n\tframes: 9", "5: the file is indented with both tabs and spaces"),
        ("---\nseed: 1", "4: a second document"),
        (
            "seed: !!python/object/apply:os.getpid []",
            "3: the tag !!python/object/apply:os.getpid is not read",
        ),
        ("seed: \x07", "3: the control character U+0007"),
        pytest.param(BOMB, "7: more than 10,000 values", id="alias bomb"),
        ("seed: &a [*a]", "3: this alias refers to a value that contains it"),
        pytest.param("seed: " + "[" * 100_000, "3: nested more than 20 levels", id="deep"),
        pytest.param("seed: " + "9" * 5000, "3: a value of more than 4,096", id="long"),
        pytest.param("#" * 300_000, " larger than 256 KiB", id="large"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(load, rest, message):
    with pytest.raises(InputError, match="^" + re.escape(f"c.yaml:{message}")):
        load(START + rest)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("batch.sise=3", "unknown key 'batch.sise'. Did you mean 'batch.size'?"),
        ("batch.size", "not KEY=VALUE"),
        ("batch.size=yes", "batch.size: 'yes' is not allowed"),
        ("batch.size=7", "batch.per_speaker: 2 does not divide"),
        ("batch.frames=[1,", "not valid YAML"),
        ("run_dir=", "run_dir: the value is missing"),
    ],
)
def test_a_bad_override_is_named(load, override, message):
    with pytest.raises(InputError, match="^" + re.escape(f"override {override!r}: {message}")):
        load(START, override)


def test_missing_keys_files_and_folders_are_explained(load, tmp_path):
    with pytest.raises(InputError, match=r"c.yaml: run_dir is required.*\nc.yaml: data.train is required"):
        load("")
    with pytest.raises(InputError, match="absent.yaml: no such file"):
        load_config("absent.yaml")
    (tmp_path / "config.yaml").touch()
    with pytest.raises(InputError, match="a directory, not a config. Did you mean .*config.yaml"):
        load_config(tmp_path)


PIECES = [*"[]{}:,-?&*!|>'\"#%\\\t\n ", "\n  ", ": ", "<<", "null", "1e", "9" * 400, "\\U", "a", "0", "é"]


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(key=st.sampled_from(list(all_keys())), text=st.lists(st.sampled_from(PIECES), max_size=8).map("".join))
def test_any_value_gives_a_config_or_an_input_error(tmp_path_factory, key, text):
    path = tmp_path_factory.getbasetemp() / "any.yaml"
    path.write_text(f"{START}{key}: {text}")
    with suppress(InputError):
        assert isinstance(load_config(path), Config)
    with suppress(InputError):
        assert isinstance(load_config(None, ["run_dir=r", "data.train=t", f"{key}={text}"]), Config)


def test_the_command_ends_with_one_message_and_status_2(tmp_path):
    (tmp_path / "c.yaml").write_text(START + "sede: 1\n")
    result = mpitrain("config", "c.yaml", cwd=tmp_path, status=2)
    assert (result.stdout, result.stderr) == (
        "",
        "error: c.yaml:3: unknown key 'sede'. Did you mean 'seed'?\n",
    )


@pytest.mark.parametrize("number", ["1e999", "-1e999", ".inf", "-inf", "nan", ".NaN", "-1e308", "9" * 400])
def test_no_key_takes_a_number_that_is_not_finite_or_hugely_negative(number):
    for key, field in all_keys().items():
        if scalar_types(field.annotation) & {int, float}:
            with pytest.raises(InputError, match="^override"):
                load_config(None, ["run_dir=r", "data.train=t", f"{key}={number}"])


@pytest.mark.parametrize(
    "setting",
    [
        *("train.epochs=1e308", "optim.lr=1e39", "loss.dplda.p_target=1e-320", "model.width=1000000000"),
        *("batch.frames=[20, 99999999999999999999]", "parallel.threads=100000", "features.channel=1e10"),
    ],
)
def test_a_number_that_would_overflow_is_refused_with_its_limit(load, setting):
    with pytest.raises(InputError, match=f"{setting.partition('=')[0]}: .* out of range. .* must be at"):
        load(START, setting)
