"""Write the small real tables that the configs read into data/. scikit-learn bundles both."""

from pathlib import Path

import numpy as np
from sklearn.datasets import load_diabetes, load_digits

folder = Path("data")
folder.mkdir(exist_ok=True)

# Efron, Hastie, Johnstone and Tibshirani (2004). The rare class is the tenth of the patients whose
# diabetes had progressed most a year later.
patients, progression = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
patients["progression"] = np.where(progression > progression.quantile(0.9), "severe", "mild")
patients.to_csv(folder / "diabetes.csv", index=False)

# Handwritten digits by Alpaydin and Kaynak (1998), cut to three classes of very unequal size.
pixels, digit = load_digits(return_X_y=True, as_frame=True)
pixels["digit"] = digit.map({3: "three", 8: "eight"}).fillna("other")
pixels[(digit != 8) | (digit.index % 3 == 0)].to_csv(folder / "digits.csv", index=False)
