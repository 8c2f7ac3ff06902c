"""Fit a map from logits to probabilities."""
