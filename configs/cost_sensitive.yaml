# A loss that weighs each class by its costs. It gets them from the costs above it.
data:
  path: data/diabetes.csv
  target: progression
costs: {fp: 1, fn: 10}
loss: CostWeightedCrossEntropy
optimizer: {use: AdamW, lr: 1e-3}
