import json

import pytest

import te_quant as tq
from te_quant import Format, Recipe, Rule
from te_quant.recipe import PRESETS
from tests.support.samples import FORMATS


def test_presets_are_what_the_docs_say():
    described = {name: (str(Recipe.preset(name).weights), str(Recipe.preset(name).inputs)) for name in PRESETS}
    nvfp4, int4 = "E2M1 in groups of 16, e4m3 scales", "INT4 in groups of 128, half scales"
    assert described == {
        "fp8": ("E4M3 per tensor", "E4M3 per tensor, calibrated"),
        "fp8-dynamic": ("E4M3 per row", "E4M3 per token"),
        "fp8-block": ("E4M3 in 128x128 blocks", "E4M3 in groups of 128"),
        "int8": ("INT8 per row, half scales", "INT8 per token"),
        "w8a16": ("INT8 per row, half scales", "None"),
        "w4a16": (int4, "None"),
        "w4a8": (int4, "E4M3 per token"),
        "nvfp4": (nvfp4, f"{nvfp4}, calibrated"),
        "nvfp4a16": (nvfp4, "None"),
        "mxfp4": ("E2M1 in groups of 32, e8m0 scales",) * 2,
        "mxfp8": ("E4M3 in groups of 32, e8m0 scales",) * 2,
    }


def test_options_adjust_a_preset():
    assert Recipe.preset("w4a8", group_size=32, symmetric=False).weights == Format("int4", "group", 32, symmetric=False)
    assert Recipe.preset("w8a16", group_size=64, grid="narrow").weights == Format("int8", "group", 64, grid="narrow")
    blocks = Recipe.preset("fp8-block", group_size=64)
    assert (blocks.weights.block_shape, blocks.inputs.group_size) == ((64, 64), 64)
    assert Recipe.preset("fp8", skip="mlp").skip == ("mlp",)


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_formats_round_trip(format):
    assert Format.from_json(format.to_json()) == format


@pytest.mark.parametrize("name", PRESETS)
def test_recipes_round_trip(name):
    recipe = Recipe.preset(name, kv_cache="fp8", only=["mlp"], skip=["*.0"], include=["x"], rules={"a": "fp8-block"})
    assert Recipe.from_json(recipe.to_json()) == recipe
    assert hash(Recipe.from_json(recipe.to_json())) == hash(recipe)
    assert json.loads(recipe.to_json())["version"] == 1
    with pytest.raises(AttributeError):
        recipe.skip = ()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_short_recipe_file_as_editors_save_it(tmp_path, encoding):
    text = '{"weights": "nvfp4",\r\n"rules": [{"pattern": "attention", "weights": {"element": "int8"}}]}\r\n'
    (tmp_path / "r.json").write_bytes(text.encode(encoding))
    expected = Recipe(weights="nvfp4", rules=[Rule("attention", weights="int8")])
    assert Recipe.from_argument(str(tmp_path / "r.json")) == expected


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Recipe.preset("nvfp"), "unknown preset 'nvfp' .did you mean 'nvfp4'"),
        (lambda: Recipe.of(None), "unknown preset None"),
        (lambda: Recipe.preset("nvfp4", group_size=32), "group_size can only be set for integer weights"),
        (lambda: Recipe.preset("w4a16", group_size=0), "positive integer"),
        (lambda: Recipe.preset("w4a16", grid="wide"), "unknown grid 'wide'"),
        (lambda: Recipe.preset("w4a16", grid="narrow", symmetric=False), "symmetric integers only"),
        (lambda: Recipe.preset("w4a16", skip=[3]), "skip takes patterns"),
        (lambda: Recipe.preset("w4a16", groupsize=32), "unknown option 'groupsize' .did you mean 'group_size'"),
        (lambda: Recipe.preset("fp8", kv_cache="nvfp4"), "KV cache cannot be"),
        (lambda: Recipe.preset("nvfp4", fp8_gradients=True), "fp8_gradients needs layers with the formats"),
        (lambda: Recipe(), "quantizes nothing"),
        (lambda: Recipe(weights=Format("e4m3", calibrated=True)), "follow the weights"),
        (lambda: Recipe(inputs=Format("e4m3", "row")), "per tensor, token or group"),
        (lambda: Recipe.from_json('{"weight": "fp8"}'), "unknown recipe key 'weight' .did you mean 'weights'"),
        (lambda: Recipe.from_json('{"weights": {"element": "int4", "bits": 4}}'), "unknown format key 'bits'"),
        (lambda: Recipe.from_json('{"weights": "fp8", "rules": [{}]}'), "a rule needs the key 'pattern'"),
        (lambda: Recipe.from_json('{"weights": "fp8", "version": 2}'), "format version 2"),
        (lambda: Recipe.from_json('{"weights": "fp8", "skip": ["a"], "skip": ["b"]}'), "'skip' appears twice"),
        (lambda: Recipe.from_json("[" * 100_000), "not valid JSON"),
        (lambda: Recipe.from_json("[]"), "must be a JSON object"),
        (lambda: Recipe.from_argument("absent.json"), "absent.json: No such file"),
        (lambda: Format("int3"), "unknown element 'int3'"),
        (lambda: Format("int4", group_size=32), "go together"),
        (lambda: Format("e4m3", symmetric=False), "only integers can be asymmetric"),
        (lambda: Format("int4", symmetric="no"), "true or false"),
        (lambda: Format("e4m3", "block", block_shape=(128, 1024)), "two integers from 1 to 256"),
        (lambda: Format("e4m3", "token", calibrated=True), "per-tensor scale or a global scale"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(tq.QuantizationError, match=message):
        make()
