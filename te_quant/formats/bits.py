"""Codes of fewer than 8 bits as a dense stream along the last dimension, the first code in the lowest bits."""

from math import gcd

import torch
from torch import Tensor
from torch.nn.functional import pad


def pack_bits(codes: Tensor, bits: int, word: torch.dtype = torch.uint8) -> Tensor:
    """uint8 codes of `bits` bits, as words of this type. Zeros fill up the last word of each row."""
    count = 8 * word.itemsize // gcd(bits, 8 * word.itemsize)
    if codes.shape[-1] % count:
        codes = pad(codes, (0, -codes.shape[-1] % count))
    if 8 % bits:
        codes, bits = _split(codes, bits, gcd(bits, 8)), gcd(bits, 8)
    while bits < 8:
        codes, bits = torch.add(codes[..., ::2], codes[..., 1::2], alpha=2**bits), 2 * bits
    return codes.flatten().contiguous().view(word).view(*codes.shape[:-1], -1)


def unpack_bits(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` codes of each row, as uint8."""
    part = gcd(bits, 8)
    parts = _split(words.flatten().contiguous().view(torch.uint8).view(*words.shape[:-1], -1), 8, part)[
        ..., : count * bits // part
    ]
    codes = parts[..., :: bits // part]
    for index in range(1, bits // part):
        codes = codes | parts[..., index :: bits // part] << index * part
    return codes


def _split(codes: Tensor, bits: int, part: int) -> Tensor:
    """Each code as several shorter ones, lowest first."""
    if part == bits:
        return codes
    return torch.stack([codes >> shift & 2**part - 1 for shift in range(0, bits, part)], -1).flatten(-2)
