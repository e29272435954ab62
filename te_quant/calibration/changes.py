"""Changes to weights that can be taken back and made again, so that a run that fails half-way loses nothing."""

from collections.abc import Callable

from torch import Tensor, nn

from te_quant.patches.te_releases import values_of
from te_quant.weights import weight_access


class Changes:
    def __init__(self) -> None:
        self._log: list[tuple[nn.Module, Callable[[], object]]] = []
        self._originals: dict[nn.Module, list[Tensor]] = {}

    def make(self, module: nn.Module, change: Callable[[], object]) -> None:
        """`change` alters the module's own parameters. It is kept, so it should hold little memory."""
        self._log.append((module, change))
        self._apply(module, change)

    def _apply(self, module: nn.Module, change: Callable[[], object]) -> None:
        with weight_access(module):
            if module not in self._originals:
                self._originals[module] = [values.clone() for values in _own_values(module)]
            change()

    def revert(self) -> None:
        while self._originals:
            module, originals = self._originals.popitem()
            with weight_access(module):
                for values, original in zip(_own_values(module), originals, strict=True):
                    values.copy_(original)

    def commit(self) -> None:
        """Make all the changes again, after `revert`, and for good."""
        for module, change in self._log:
            with weight_access(module):
                change()


def _own_values(module: nn.Module) -> list[Tensor]:
    return [values_of(parameter) for parameter in module.parameters(recurse=False)]
