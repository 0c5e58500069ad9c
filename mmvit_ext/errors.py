"""Errors whose message names the cause and the fix, so that commands print no traceback."""

# Set by our launcher: the folder in which a failing rank leaves its message.
ERROR_FOLDER_VARIABLE = "MMVIT_ERROR_FOLDER"


class MMViTError(Exception):
    """Something that the user can put right."""


class WeightsError(MMViTError, RuntimeError):
    """A checkpoint cannot be fetched or read, or does not fit the model."""


class ArgumentError(MMViTError, ValueError):
    """An argument or config value is outside what is accepted."""


def require(holds: object, name: str, value: object, accepted: str) -> None:
    """Refuse an argument, giving the received value and the accepted ones."""
    if not holds:
        raise ArgumentError(f"{name} must be {accepted}, but got {value!r}")
