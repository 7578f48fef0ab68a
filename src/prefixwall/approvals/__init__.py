"""What is public: the catalogue's entries, decisions on them, and a server's copy of those."""
