"""What the tests of offloaded, sharded and packed-on-load models share."""

from hashlib import sha256

import torch
import transformers

import te_quant as tq
from tests.support.language_models import IDS


def pretrained(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def loop(model):
    for ids in IDS:
        model(ids[None])


def checksums(folder):
    return {str(path): path.is_file() and sha256(path.read_bytes()).hexdigest() for path in folder.rglob("*")}


def exported(model):
    return {name: tensor.cpu().clone() for name, tensor in tq.export_tensors(model)}


def assert_same_tensors(got, expected):
    assert got.keys() == expected.keys()
    for name, tensor in expected.items():
        assert got[name].dtype == tensor.dtype, name
        assert torch.equal(got[name].flatten().view(torch.uint8), tensor.flatten().view(torch.uint8)), name
