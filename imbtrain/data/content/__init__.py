"""Columns of free text or of image files, and the encoders that turn them into numbers."""
