"""Text as hashed counts of its words and of runs of its letters, which needs no download."""

import numpy as np
from numpy.typing import NDArray

NAME, WIDTH = "ngrams", 2048
_MOST_LETTERS = 10_000


def hashed_ngrams(texts: list[str]) -> NDArray[np.float32]:
    """``(N, WIDTH)``, each row with a mean square of 1."""
    from sklearn.feature_extraction.text import HashingVectorizer  # slow to import
    from sklearn.preprocessing import normalize

    texts, total = [text[:_MOST_LETTERS] for text in texts], 0
    for analyzer, lengths in (("word", (1, 1)), ("char_wb", (2, 4))):
        hasher = HashingVectorizer(
            analyzer=analyzer, ngram_range=lengths, n_features=WIDTH, norm=None
        )
        counts = hasher.transform(texts)
        counts.data = np.sign(counts.data) * np.log1p(abs(counts.data))
        total += normalize(counts)
    return (normalize(total) * WIDTH**0.5).astype(np.float32).toarray()
