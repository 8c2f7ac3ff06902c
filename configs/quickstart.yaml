# Which diabetes patients will get much worse within a year? About one in ten does.
# examples/make_tables.py writes the table. With no method named, the default table model trains.
data:
  path: data/diabetes.csv
  target: progression
  test_size: 0.3
costs:
  fp: 1   # an extra check-up
  fn: 10  # a missed severe case
