"""Make what the checks look at: with our recipe, the user's function, or from a finished file."""
