"""The exceptions that trajcal raises deliberately. Their messages are shown to the analyst.

Messages name a setting by its flag. The Python API and the pages rewrite flags with `settings.replace_flags`.
"""


class TrajcalError(Exception):
    """Base class of the errors that the analyst can correct."""


class InputError(TrajcalError):
    """A file or setting is invalid, or produces an empty result."""


class CustomNetworkError(InputError):
    """The operation requires a user-defined `Network` subclass, whose code a study does not store."""


class MissingDataError(InputError):
    """A step needs imported data that the study does not have."""


class StudyError(TrajcalError):
    """The study directory is missing, damaged or written by a newer release."""


class DiskFullError(StudyError):
    """The file system of the study has no free space."""


class StaleResultWarning(UserWarning):
    """A result was computed from inputs that the study has since replaced."""


class DivergenceError(InputError):
    """Training produced a loss that is not finite."""
