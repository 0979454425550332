"""The stages of a check, one to a file. `run_case` calls them in order."""
