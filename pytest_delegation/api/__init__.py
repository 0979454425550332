"""The checks as Python functions, for users, the plugin and the command."""
