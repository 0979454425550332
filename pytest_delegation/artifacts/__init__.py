"""The folder of files that one case leaves behind on request."""
