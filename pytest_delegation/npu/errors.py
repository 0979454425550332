"""The two ways in which a run ends early."""


class ProgramFault(Exception):
    """The commands do something that cannot be right. The text is a sentence less its subject."""


class CannotRun(Exception):
    """The commands use something that is not written here. That says nothing against them."""
