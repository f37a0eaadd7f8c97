import pytest

from mpitrain.config.features import FeaturesConfig
from mpitrain.errors import InputError
from mpitrain.frontend.kaldi_conf import read_kaldi_conf


def read(path, text, **settings):
    path.write_bytes(text.encode())
    return read_kaldi_conf(path, FeaturesConfig(**settings))


def test_what_the_file_leaves_out_has_kaldis_default(tmp_path):
    assert read(tmp_path / "mfcc.conf", "") == FeaturesConfig(
        kind="mfcc", bins=23, cepstra=13, use_energy=True
    )
    assert read(tmp_path / "fbank.conf", "", normalise="none") == FeaturesConfig(bins=23, normalise="none")
    assert read(tmp_path / "a.conf", "--num-ceps=20").kind == "mfcc"


def test_htk_compat_changes_nothing_in_a_filterbank_without_energy(tmp_path):
    assert read(tmp_path / "fbank.conf", "--htk-compat=true") == FeaturesConfig(bins=23)
    with pytest.raises(InputError, match="fbank.conf:1: .*htk-compat"):
        read(tmp_path / "fbank.conf", "--htk-compat\n--use-energy=true")


def test_a_file_as_people_save_it(tmp_path):
    text = "\ufeff# 8 kHz\r\n\r\n --sample_frequency=8000 # phone\r\n--use-energy\r\n"
    text += "--dither=0\r\n--htk-compat=false\r\n--snip-edges=F\r\n--high-freq=-200"
    expected = FeaturesConfig(bins=23, sample_rate=8000, use_energy=True, snip_edges=False, high_hz=-200)
    assert read(tmp_path / "fbank.conf", text) == expected


@pytest.mark.parametrize(
    "line", ["--htk-compat=true", "--vtln-warp=1.1", "--num-mel-bin=4", "num-ceps 13", "--num-mel-bins=many"]
)
def test_options_that_cannot_be_followed_are_refused_by_line(tmp_path, line):
    with pytest.raises(InputError, match=f"mfcc.conf:2: .*{line}"):
        read(tmp_path / "mfcc.conf", f"--dither=1\n{line}\n")
