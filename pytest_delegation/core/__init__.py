"""The records and tables that all other parts share. They need no torch."""
