"""Find the model of a test that has only the marker. Importing a module here loads torch."""
