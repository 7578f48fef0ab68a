"""Approvals as a folder of files, which can live in git and be applied to any deployment."""
