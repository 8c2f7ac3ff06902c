# For imbtrain compare. Plain training always runs too.
data:
  path: data/diabetes.csv
  target: progression
costs: {fp: 1, fn: 10}
folds: 3
methods:
  undersampling:  # a built-in method
  focal:          # and one of your own
    loss: {use: FocalLoss, gamma: 2}
