"""Errors that are written for the user: what was found, what was expected and what to do."""


class NinodesError(RuntimeError):
    """An input, a setting or a result that cannot be used."""


class BudgetError(NinodesError):
    """The work does not fit the memory budget."""


class UnsupportedError(NinodesError):
    """The engine does not compute this model. The message is the reason for leaving it to stock."""


class NonFiniteError(NinodesError):
    """A computation gave NaN or infinity."""


class KernelError(NinodesError):
    """One of our kernels could not be launched."""


class CrashError(NinodesError):
    """A process of ours died or hung."""


class CaptureError(NinodesError):
    """A capture that cannot be used. The message is one line, and follows the file's name."""
