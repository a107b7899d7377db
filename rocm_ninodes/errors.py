"""Errors that are written for the user: what was found, what was expected and what to do."""

RAW_ERRORS = (
    RuntimeError,
    MemoryError,
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    ArithmeticError,
    AssertionError,
)
"""What torch and ComfyUI raise for an input that they cannot use. Cancel is none of these."""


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


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed. Torch gives a CPU's failures, and some drivers', no class of their own."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    text = str(error).lower() if isinstance(error, RuntimeError) and not isinstance(error, NinodesError) else ""
    return any(words in text for words in ("out of memory", "defaultcpuallocator", "bad_alloc"))
