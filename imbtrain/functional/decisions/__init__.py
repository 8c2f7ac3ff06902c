"""From probabilities or scores to actions."""
