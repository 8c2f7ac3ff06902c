"""The default model for tables, and its parts."""
