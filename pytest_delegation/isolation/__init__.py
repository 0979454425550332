"""Keep upstream's crashes, output and global state away from the test run."""
