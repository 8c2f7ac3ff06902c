# Each epoch takes every rare row and a fresh draw of the common ones.
data:
  path: data/diabetes.csv
  target: progression
costs: {fp: 1, fn: 10}
sampler:
  use: UnderSampler
  ratio: 0.25  # one rare row to four common ones
