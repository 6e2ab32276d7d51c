"""A model as a PyTorch module. It needs the extra `[torch]`."""

from ebmdsl.errors import MissingLibraryError

try:
    from ebmdsl.torch.layer import Layer
except ImportError as error:
    raise MissingLibraryError.replacing(error, "torch", "PyTorch") from None

__all__ = ["Layer"]
