network:
  use: MLP
  hidden:
  - 8
sampler:
  use: UnderSampler
callbacks:
  use: EmbeddingSMOTE
decision:
  use: RecallFloor
  recall: 0.6
  confidence: 0.7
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
seed: 0
bias_variance: 0
