"""What the firmware team gets of a case that passed: the file, a header, vectors and a manifest."""
