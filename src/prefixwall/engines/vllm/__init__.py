"""The two halves of the vLLM plugin: one in each API process, one in each engine core."""
