"""What must hold for any format, tensor and recipe, on seeded random ones."""

import json
from contextlib import suppress
from random import Random

import pytest
import torch

from te_quant import Format, QuantizationError, Recipe, Rule, fake_quantize, numerics
from te_quant.formats.bits import pack_bits, unpack_bits
from te_quant.formats.format import GRANULARITIES, INTEGER_GRIDS
from te_quant.formats.grids import ELEMENTS, SCALE_TYPES
from te_quant.packed import PackedWeight
from tests.support.samples import same_bits

CASES = 200
JUNK = [None, True, 0, -1, 2**70, 1.5, float("nan"), "", "fp8", "é\0", [], [[]], [1, 2], ["*"], {}, {"a": 1}]


def valid(make, random):
    while True:
        with suppress(QuantizationError):
            return make(random)


def any_format(random):
    granularity = random.choice(GRANULARITIES)
    return Format(
        random.choice(list(ELEMENTS)),
        granularity,
        group_size=random.choice([1, 3, 16, 32]) if granularity == "group" else None,
        block_shape=(random.randint(1, 9), random.choice([5, 16])) if granularity == "block" else None,
        scale_type=random.choice(list(SCALE_TYPES)),
        symmetric=random.random() < 0.7,
        grid=random.choice(["full", *INTEGER_GRIDS]),
    )


def any_recipe(random):
    def formats():
        return {name: valid(any_format, random) for name in ("weights", "inputs", "outputs") if random.random() < 0.5}

    def patterns():
        return random.choices(["experts", "*.0.*", 'é"\\', "mlp"], k=random.randrange(3))

    rules = [Rule(pattern, **formats()) for pattern in patterns()]
    return Recipe(**formats(), kv_cache=random.choice([None, "fp8"]), only=patterns(), skip=patterns(), rules=rules)


def formats_and_matrices(seed):
    random, generator = Random(seed), torch.Generator().manual_seed(seed)
    for _ in range(CASES):
        format = valid(any_format, random)
        shape = random.randint(1, 20), format.width_multiple * random.randint(1, 7)
        x = torch.randn(shape, generator=generator) * 10 ** random.uniform(-2, 2)
        yield (
            format,
            (x * (torch.rand(shape, generator=generator) < 0.9)).to(random.choice([torch.float32, torch.bfloat16])),
        )


def test_values_keep_their_order_under_one_scale_and_zeros_stay():
    for format, x in formats_and_matrices(0):
        y, (height, width) = fake_quantize(x, format), format.block(*x.shape)
        assert (y[x == 0] == 0).all() and (x * y >= 0).all(), format
        order = x[:height, :width].flatten().argsort()
        assert (y[:height, :width].flatten()[order].diff() >= 0).all(), format


def test_a_block_depends_only_on_itself():
    for format, x in formats_and_matrices(1):
        if not format.has_tensor_scale:
            height, width = format.block(*x.shape)
            alone = fake_quantize(x[:height, -width:], format)
            assert same_bits(alone, fake_quantize(x, format)[:height, -width:]), format


def test_a_packed_weight_has_the_fake_quantized_values():
    for format, x in formats_and_matrices(2):
        if format.granularity != "token":
            packed = PackedWeight(numerics.encode(x, format))
            assert same_bits(packed.encoded().value(x.dtype), fake_quantize(x, format)), format


@pytest.mark.parametrize("bits", range(2, 9))
def test_codes_are_one_little_endian_stream(bits):
    random = Random(bits)
    for count in range(1, 70):
        codes = [random.getrandbits(bits) for _ in range(count)]
        words = pack_bits(torch.tensor([codes], dtype=torch.uint8), bits, random.choice([torch.uint8, torch.int32]))
        assert int.from_bytes(words.numpy().tobytes(), "little") == sum(c << bits * i for i, c in enumerate(codes))
        assert unpack_bits(words, bits, count).tolist() == [codes]


def test_recipes_round_trip():
    random = Random(0)
    for recipe in (valid(any_recipe, random) for _ in range(CASES)):
        assert Recipe.from_json(recipe.to_json()) == recipe


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


def test_a_damaged_recipe_is_refused_or_is_a_recipe():
    random, refused = Random(1), 0
    for _ in range(10 * CASES):
        values = json.loads(valid(any_recipe, random).to_json())
        node, key = random.choice(list(places(values)))
        node[key] = random.choice(JUNK)
        try:
            recipe = Recipe.from_json(json.dumps(values))
        except QuantizationError:
            refused += 1
        else:
            assert Recipe.from_json(recipe.to_json()) == recipe
    assert refused > 5 * CASES
