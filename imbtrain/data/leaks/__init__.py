"""Find what would let a model score well on test rows without learning anything."""
