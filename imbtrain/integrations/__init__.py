"""imbtrain in other libraries' training loops. Each module needs its own extra."""
