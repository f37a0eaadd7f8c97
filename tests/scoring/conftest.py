from types import SimpleNamespace

import pytest

from tests.scoring.samples import draw, write_vectors


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """Training and test vectors of a known model, with all test pairs as trials."""
    folder = tmp_path_factory.mktemp("vectors")
    made = SimpleNamespace(folder=folder)
    for part, speakers, each, seed in ("train", 60, 8, 1), ("test", 12, 5, 2):
        vectors, labels = draw(speakers, each, seed)
        ids = [f"{part}{label:02}-{row % each}" for row, label in enumerate(labels)]
        (folder / part).mkdir()
        (folder / part / "utt2spk").write_text("".join(f"{name} {name[:-2]}\n" for name in ids))
        setattr(made, part, write_vectors(folder / part / "xvector.ark", ids, vectors))
        setattr(made, f"{part}_vectors", vectors)
    made.ids = ids
    made.pairs = [(i, j) for i in range(len(ids)) for j in range(i)]
    made.trials = folder / "test" / "trials"
    made.trials.write_text(
        "".join(f"{ids[i]} {ids[j]} {'' if labels[i] == labels[j] else 'non'}target\n" for i, j in made.pairs)
    )
    return made
