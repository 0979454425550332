"""Read and run graphs and `.pte` files. Nothing here knows a backend or the user's model."""
