"""Codes of fewer than 8 bits as a dense stream along the last dimension, the first code in the lowest bits."""

from math import gcd

import torch
from torch import Tensor
from torch.nn.functional import pad


def pack_bits(codes: Tensor, bits: int, word: torch.dtype = torch.uint8) -> Tensor:
    """uint8 codes of 2, 4, 6 or 8 bits, as words of this type. Zeros fill up the last word of each row."""
    count = 8 * word.itemsize // gcd(bits, 8 * word.itemsize)
    if codes.shape[-1] % count:
        codes = pad(codes, (0, -codes.shape[-1] % count))
    if bits == 6:
        codes, bits = torch.stack((codes & 3, codes >> 2 & 3, codes >> 4), -1).flatten(-2), 2
    while bits < 8:
        codes, bits = torch.add(codes[..., ::2], codes[..., 1::2], alpha=2**bits), 2 * bits
    return codes.contiguous().view(word)


def unpack_bits(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` codes of each row, as uint8."""
    if bits == 6:
        pairs = unpack_bits(words, 2, 3 * count)
        return pairs[..., ::3] | pairs[..., 1::3] << 2 | pairs[..., 2::3] << 4
    codes = words.flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    if bits < 8:
        codes = torch.stack([codes >> shift & 2**bits - 1 for shift in range(0, 8, bits)], -1).flatten(-2)
    return codes[..., :count]
