"""`te-quant doctor`."""

import warnings

from rich.console import Console
from rich.table import Table
from rich.text import Text

from te_quant.errors import QuantizationError


def doctor() -> None:
    """Print the installed versions, and check each patched layer's numbers on them."""
    from te_quant import diagnosis

    console = Console(markup=False, highlight=False)
    for name, version in diagnosis.versions().items():
        console.print(f"{name:20}{version or 'not installed'}")
    console.print(f"{'kernels':20}{diagnosis.back_end()}\n")
    with warnings.catch_warnings(action="ignore"):  # the libraries' own, about their optional packages
        checks = list(diagnosis.checks())
    table = Table("Layer", "Type", "Error", "Result", "Ran on", box=None, pad_edge=False)
    for check in checks:
        dtype, result = str(check.dtype).removeprefix("torch."), "ok" if check.passed else "FAILED"
        table.add_row(check.layer, dtype, f"{check.error:.0e}", result, Text(check.path))
    console.print(table)
    if failed := dict.fromkeys(check.layer for check in checks if not check.passed):
        raise QuantizationError(f"the self-check failed for {', '.join(failed)}; do not train on this installation.")
