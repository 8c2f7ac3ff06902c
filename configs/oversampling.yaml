# New blends of rare rows each epoch, beside common rows drawn from every cluster.
data:
  path: data/diabetes.csv
  target: progression
costs: {fp: 1, fn: 10}
sampler:
  use: SMOTESampler
  ratio: 1.0
  undersampler: {use: ClusterSampler, ratio: 0.25}
