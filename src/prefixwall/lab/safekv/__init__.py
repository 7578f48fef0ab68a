"""The design of SafeKV (Chu et al., 2025), as a baseline to compare with. It serves nothing."""
