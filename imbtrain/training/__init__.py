"""From encoded rows to a trained module: splits, loaders and the fit."""
