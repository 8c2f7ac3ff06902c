"""Write the small data sets that the configs read into data/."""

from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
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

# Some of the same digits as pictures, in a folder for each class.
images = load_digits().images
for name, number, count in (("zero", 0, 40), ("one", 1, 15), ("seven", 7, 10)):
    (folder / "photos" / name).mkdir(parents=True, exist_ok=True)
    for row in np.flatnonzero(digit == number)[:count]:
        picture = Image.fromarray((255 - 15 * images[row]).astype(np.uint8))
        picture.save(folder / "photos" / name / f"{row}.png")

# Made-up support tickets, of which few are about fraud.
rng = np.random.default_rng(0)
complaints = {
    "delivery": ["my parcel has not come", "the box was left in the rain", "tracking is stuck"],
    "billing": ["I was charged twice", "the invoice has the wrong tax", "where is my refund"],
    "fraud": ["someone else used my card", "I never placed this order", "my account was hacked"],
}
openings = ["Hello,", "Hi there,", "Good morning.", "Sorry to bother you, but", "Urgent:"]
teams = rng.choice(list(complaints), 300, p=[0.62, 0.32, 0.06])
bodies = [
    f"{rng.choice(openings)} {rng.choice(complaints[team])}. It is order {rng.integers(10**5)}."
    for team in teams
]
pd.DataFrame({"body": bodies, "team": teams}).to_csv(folder / "tickets.csv", index=False)
