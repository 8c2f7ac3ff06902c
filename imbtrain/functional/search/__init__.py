"""The exact searches behind ``knn`` and the resamplers. They take checked matrices."""
