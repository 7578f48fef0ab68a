"""The rule, stamps and block keys. Nothing here does I/O or reads a clock."""
