"""Readers of exported programs and `.pte` files. They change nothing and know no backend."""
