network:
  use: MLP
  hidden:
  - 8
ensemble:
  use: Bagging
  members: 2
decision:
  use: Budget
  action: review
  limit: 3
  per: shop
trainer:
  max_steps: 60
patience: 8
data:
  encoding: utf-8-sig
  path: /tmp/format_1/train.csv
  target: label
  test_size: 0.2
  val_size: 0.2
  batch_size: 256
  num_workers: 0
costs:
  actions:
    approve:
      fine: 0.0
      fraud: amount
    review:
      fine: 3.0
      fraud: 3.0
seed: 0
bias_variance: 0
