# Flag as few patients as will find 70% of the severe cases, with 90% confidence.
data:
  path: data/diabetes.csv
  target: progression
costs: {fp: 1, fn: 10}
decision: {use: RecallFloor, recall: 0.7, confidence: 0.9}
