"""Matrix completion for ratings, survey answers, votes and quantized readings, on Dask."""

import lazy_loader

__version__ = "0.1.0"

# The names in __init__.pyi load on first use, so that `qmc-dask --help` never waits for Numba or Dask.
__getattr__, _, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__.remove("sklearn")  # Listing it would import a library that is optional.


def __dir__() -> list[str]:
    return __all__
