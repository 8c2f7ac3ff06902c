# Three classes with costs by name, and an extra action for the unclear cases.
data:
  path: data/digits.csv
  target: digit
costs:
  actions:
    other: {other: 0, three: 10, eight: 30}
    three: {other: 2, three: 0, eight: 30}
    eight: {other: 2, three: 10, eight: 0}
    review: {other: 0.5, three: 0.5, eight: 0.5}
sampler: {use: BalancedSampler, power: 0.5}
loss: LogitAdjustedLoss  # gets its class counts from the sampler
