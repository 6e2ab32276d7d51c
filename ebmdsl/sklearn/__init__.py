"""A model as a scikit-learn estimator. It needs the extra `[sklearn]`."""

from ebmdsl.errors import BackendError


class _MissingLibrary(BackendError, ImportError):
    """Also an ImportError, for programs that fall back on something else."""


try:
    from ebmdsl.sklearn.estimator import Estimator
except ImportError as error:
    if (error.name or "").partition(".")[0] != "sklearn":
        raise
    raise _MissingLibrary(
        f'ebmdsl.sklearn needs scikit-learn ({error}); in a clone of ebmdsl, run: pip install ".[sklearn]"'
    ) from None

__all__ = ["Estimator"]
