# Lending, where each applicant has costs of their own. docs/benchmarks.md describes the data.
data:
  path: ../shared/data/credit_kaggle2011.parquet
  target: target
costs:  # columns, which are kept out of the features
  fp: cost_fp
  fn: cost_fn
  tp: cost_tp
  tn: cost_tn
