"""Methods that add or remove rows."""
