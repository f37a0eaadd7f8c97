"""The config: its schema, and how it is read, shown and compared."""
