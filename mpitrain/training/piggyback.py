"""An existing system's stored vectors, lined up with the utterances of a corpus."""

import numpy as np

from mpitrain.data.corpus import Corpus
from mpitrain.scoring.embeddings import Embeddings


def vectors_for(corpus: Corpus, base: Embeddings) -> np.ndarray:
    ids = [corpus.id(index) for index in range(len(corpus))]
    return base.vectors[base.rows(ids, corpus.path)]
