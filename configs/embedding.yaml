# SMOTE on the network's own embeddings, inside the training loop.
data:
  path: data/diabetes.csv
  target: progression
costs: {fp: 1, fn: 10}
network: {use: MLP, hidden: [64, 32], dropout: 0.1}
callbacks:
  - {use: EmbeddingSMOTE, k: 5}
