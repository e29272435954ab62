"""One module's tensors in a checkpoint, each checked as it is read."""

from dataclasses import dataclass, field, replace
from math import gcd

import torch
from torch import Tensor

from te_quant.errors import QuantizationError
from te_quant.formats import Format
from te_quant.formats.encoded import Encoded
from te_quant.formats.reference import Scales
from te_quant.formats.stored_scales import restore_scale
from te_quant.weights.checkpoint import Checkpoint

FLOATS = (torch.bfloat16, torch.float16, torch.float32)


class CheckpointError(QuantizationError):
    """One that already names its file."""


def element_of(bits: int) -> str:
    """Integers of other widths widen to the next that we have."""
    if bits not in range(1, 9):
        raise ValueError(f"integers cannot have {bits!r} bits")
    return f"int{next(wide for wide in (2, 4, 8) if wide >= bits)}"


@dataclass
class Stored:
    """`shape` is the [out, in] that the model's config gives the module, and `taken` the keys read so far."""

    checkpoint: Checkpoint
    name: str
    shape: tuple[int, int] = (1, 1)
    kind: str = "linear"
    taken: set[str] = field(default_factory=set)
    device: torch.device | str = "cpu"

    def __contains__(self, suffix: str) -> bool:
        return f"{self.name}.{suffix}" in self.checkpoint

    def error(self, suffix: str, problem: str) -> CheckpointError:
        key = f"{self.name}.{suffix}"
        return CheckpointError(f"{self.checkpoint.file(key)}: {key} {problem}.")

    def take(self, suffix: str, shape: tuple[int, ...], *dtypes: torch.dtype) -> Tensor:
        if suffix not in self:
            raise self.error(suffix, "is missing; copy the checkpoint again")
        tensor = self.checkpoint[f"{self.name}.{suffix}"].to(self.device)
        self.taken.add(f"{self.name}.{suffix}")
        if self.kind == "conv1d" and suffix == "weight":
            tensor = tensor.t().contiguous()
        if tensor.numel() == 1 and set(shape) <= {1}:
            tensor = tensor.view(shape)
        if tensor.shape != shape or tensor.dtype not in dtypes:
            raise self.error(
                suffix,
                f"is {tensor.dtype} {list(tensor.shape)}, and the configuration calls for {dtypes[0]} {list(shape)}; "
                "use the config files that were written with these weights",
            )
        return tensor

    def scale(self, suffix: str, shape: tuple[int, ...] = (1, 1), *dtypes: torch.dtype) -> Tensor:
        """As float32."""
        scale = restore_scale(self.take(suffix, shape, *dtypes or FLOATS))
        if not scale.isfinite().all():
            raise self.error(suffix, "holds NaN or infinity; quantize the model again")
        return scale

    def integers(
        self, codes: Tensor, bits: int, group_size: int | None, scale: Tensor, zero_point: Tensor | None, groups: str
    ) -> tuple[Encoded, Tensor | None]:
        """Other tools' integer weights as one of our formats, and the order of its columns if they had to move.

        `groups` names the tensor, if there is one, that says which group each column is in.
        """
        columns, order = self.shape[1], None
        size = group_size or columns
        if groups in self:
            group, order = self.take(groups, (columns,), torch.int32, torch.int64).long().sort(stable=True)
            unmoved = torch.arange(columns, device=self.device)
            if not torch.equal(group, unmoved // size):
                raise self.error(groups, f"does not divide the columns into groups of {size}; check group_size")
            codes, order = (codes, None) if torch.equal(order, unmoved) else (codes[:, order], order)
        offset = torch.full_like(scale, 2 ** (bits - 1))
        zero_point = offset if zero_point is None else zero_point.float()
        symmetric = bits in (2, 4, 8) and torch.equal(zero_point, offset)
        # Smaller groups that repeat a scale stand in for a last group that is short.
        width = gcd(size, columns)
        scale, zero_point = (
            part.repeat_interleave(size // width, 1)[:, : columns // width] for part in (scale, zero_point)
        )
        format = Format(element_of(bits), "group", width, symmetric=symmetric)
        if group_size is None:
            format = replace(format, granularity="row" if len(scale) == len(codes) else "tensor", group_size=None)
        grid = "signed" if symmetric and (scale < 0).any() else "full"
        format = replace(format, scale_type=narrowest_type(scale), grid=grid)
        return Encoded(format, codes, Scales(scale, None if symmetric else zero_point)), order


def narrowest_type(scale: Tensor) -> str:
    """The scale type that holds these scales exactly, and that the most checkpoint formats can store."""
    exact = [name for name in ("bfloat16", "float16") if torch.equal(scale.to(getattr(torch, name)).float(), scale)]
    return "half" if len(exact) == 2 else exact[0] if exact else "float32"
