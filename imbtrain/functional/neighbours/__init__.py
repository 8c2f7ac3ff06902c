"""Exact nearest neighbours: ``knn``, and the searches behind it and the resamplers."""
