"""A saved model, opened."""

from typing import Any, NoReturn

from ordjax.errors import ModelError
from ordjax.fitting import model_file
from ordjax.fitting.estimates import Estimates
from ordjax.results import Fit


class Saved(Fit):
    """A fit without its rows. The calls that need them say so."""

    def __init__(self, content: Any, fields: dict[str, Any]) -> None:
        self.__dict__.update(fields, _content=content)

    def __getattr__(self, name: str) -> Any:
        if name not in self.__dataclass_fields__:
            raise AttributeError(f"'Fit' object has no attribute {name!r}")
        self.require_resampling("This call")

    def require_resampling(self, purpose: str) -> NoReturn:
        raise ModelError(
            f"{purpose} needs the rows that were fitted, and a saved model has none. Pass data "
            "or values if the call takes any, or else fit again with oj.fit(saved.model, data)."
        )

    def require_maximum(self, purpose: str, allow_robust: bool = False) -> NoReturn:
        self.require_resampling(purpose)

    code = Estimates.code
    posterior = Estimates.posterior

    def save(self, path: model_file.PathLike) -> None:
        model_file.write(self._content, path)


def load(path: model_file.PathLike) -> Fit:
    """Open a file that `Fit.save` wrote. This runs none of its author's code."""
    return Saved(*model_file.read(path))
