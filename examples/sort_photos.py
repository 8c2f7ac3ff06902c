"""Learn from a few pictures of each class, and sort a folder of others.

Run examples/make_tables.py first.
"""

from pathlib import Path

import imbtrain as it

files = sorted(Path("data/photos").glob("*/*.png"))
train, new = files[::2], files[1::2]
model = it.ImbalancedClassifier().fit(train, [file.parent.name for file in train])
print(f"Balanced accuracy: {model.score(new, [file.parent.name for file in new]):.2f}")

print(model.run_.predict("data/photos").head())  # a row for each file, with its probabilities
