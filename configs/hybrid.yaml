# Resample the training rows once: add synthetic rare rows, then clean the border.
data:
  path: data/diabetes.csv
  target: progression
costs: {fp: 1, fn: 10}
resampler:
  - {use: smote, ratio: 0.5}
  - {use: enn, k: 3}
