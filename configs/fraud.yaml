# Card fraud: a miss costs the payment's amount, and analysts can review only so many.
# docs/benchmarks.md says where to get the file.
data:
  path: data/creditcard.csv
  target: Class
  time: Time      # test on the latest payments
  keep: [Amount]  # known before the decision, so it is safe as a feature
costs:
  actions:  # each action's cost for each class
    approve: {0: 0, 1: Amount}
    review: {0: 3, 1: 3}
    block: {0: 20, 1: 0}
decision: {use: Budget, action: review, limit: 50}
