"""What a run achieves on labelled rows, and how sure that is."""
