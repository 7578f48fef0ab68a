"""The experiments of `prefixwall bench`, one to a file."""
