ensemble:
  use: TableModel
  folds: 2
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
  fp: 10.0
  fn: amount
seed: 0
bias_variance: 0
