"""The rules that place each block in a namespace. No I/O, no clock, no engine."""
