# Eight networks, each on an undersample of its own, trained together.
data:
  path: data/diabetes.csv
  target: progression
costs: {fp: 1, fn: 10}
network: {use: MLP, hidden: [32]}
ensemble: {use: Bagging, members: 8}
