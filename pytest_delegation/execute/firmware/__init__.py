"""Run a `.pte` in firmware: on QEMU, on Arm's simulator, or on the user's board."""
