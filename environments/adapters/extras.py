"""The packages that adapters need."""

import importlib
from typing import Any

from rollmill.environments.errors import ConfigError


def require(module: str, package: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"this needs the package {package} ({error}). Install it with: pip install {package}"
        ) from None
