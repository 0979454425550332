"""The files that users keep, and that every later release must still read."""
