"""A model as a scikit-learn estimator. It needs the extra `[sklearn]`."""

from ebmdsl.errors import MissingLibraryError

try:
    from ebmdsl.sklearn.estimator import Estimator
except ImportError as error:
    raise MissingLibraryError.replacing(error, "sklearn", "scikit-learn") from None

__all__ = ["Estimator"]
