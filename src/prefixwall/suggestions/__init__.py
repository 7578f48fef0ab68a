"""Counts preambles, and shows the operator what to review. Nothing here changes a hit."""
