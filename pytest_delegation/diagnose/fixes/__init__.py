"""Try changes that might mend a failure, and write them down for the user to paste."""
