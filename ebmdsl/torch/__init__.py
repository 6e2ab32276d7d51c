"""A model as a PyTorch module. It needs the extra `[torch]`."""

from ebmdsl.errors import BackendError


class _MissingLibrary(BackendError, ImportError):
    """Also an ImportError, for programs that fall back on something else."""


try:
    from ebmdsl.torch.layer import Layer
except ImportError as error:
    if (error.name or "").partition(".")[0] != "torch":
        raise
    raise _MissingLibrary(
        f'ebmdsl.torch needs PyTorch ({error}); in a clone of ebmdsl, run: pip install ".[torch]"'
    ) from None

__all__ = ["Layer"]
