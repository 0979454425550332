"""The cache's files and the parts of its keys. `case_cache.py` puts them together."""
