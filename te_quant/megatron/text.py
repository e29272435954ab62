"""Text as bytes or tokens, cut into batches that depend on the step alone and not on the parallel layout."""

from array import array
from hashlib import sha256
from pathlib import Path

import torch
from torch import Tensor

from te_quant.dataset import read_dataset
from te_quant.errors import QuantizationError

VOCABULARY = 256
HELD_OUT_SEQUENCES = 2048
FEWEST_READ = 2**21


def enough_for(steps: int, batch_size: int, sequence_length: int) -> int:
    """How many tokens or bytes of a data set to read: twice what training takes, and never very few."""
    return max(2 * steps * batch_size * sequence_length, FEWEST_READ)


def read_text(dataset: str | Path | None, characters: int | None = None) -> str:
    """A data set, or without one the documentation that ships with Python."""
    if dataset is not None:
        return read_dataset(dataset, characters=characters)
    from pydoc_data.topics import topics

    return "\n".join(topics.values())


class Corpus:
    """The first nine tenths of a text are for training, and the rest is held out.

    A string is read as bytes. A model with tokens is larger, and is scored on less.
    """

    def __init__(self, text: str | list[int], sequence_length: int, batch_size: int, seed: int) -> None:
        self.window, self.batch_size, self.seed = sequence_length + 1, batch_size, seed
        if isinstance(text, str):
            data, dtype, self.unit, self._held_out_sequences = text.encode(), torch.uint8, "byte", HELD_OUT_SEQUENCES
        else:
            data, dtype, self.unit, self._held_out_sequences = (
                array("i", text).tobytes(),
                torch.int32,
                "token",
                4 * batch_size,
            )
        self.tokens = torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0)
        self.digest = sha256(data).hexdigest()
        if (count := len(self.tokens)) < (needed := 10 * self.window):
            raise QuantizationError(
                f"the text has {count:,} {self.unit}s, and holding out a tenth that fills a sequence takes {needed:,}; "
                "use a longer text or a smaller --seq-len."
            )
        self._training, self._held_out = self.tokens.tensor_split([count - count // 10])

    def first_batches(self, sequences: int) -> list[Tensor]:
        """Whole batches from the start of the training text, with this many different sequences."""
        windows = self._training.unfold(0, self.window, self.window - 1)[:sequences]
        if len(windows) < sequences:
            raise QuantizationError(
                f"the training text fills {len(windows)} sequences, and calibration takes {sequences}; "
                "use a longer text, or fewer --samples."
            )
        count = -(-len(windows) // self.batch_size) * self.batch_size
        return list(windows[torch.arange(count) % len(windows)].long().split(self.batch_size))

    def training_batch(self, step: int) -> Tensor:
        generator = torch.Generator().manual_seed(self.seed * 1_000_003 + step)
        windows = self._training.unfold(0, self.window, 1)
        return windows[torch.randint(len(windows), (self.batch_size,), generator=generator)].long()

    def held_out_batches(self) -> list[Tensor]:
        """Whole batches of sequences, spread evenly over the held-out text. They repeat if it is short."""
        windows = self._held_out.unfold(0, self.window, self.window)
        count = max(min(len(windows), self._held_out_sequences) // self.batch_size, 1) * self.batch_size
        return list(windows[torch.arange(count) * len(windows) // count].long().split(self.batch_size))
