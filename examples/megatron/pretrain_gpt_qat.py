"""Megatron-LM's own training loop with QAT. The four lines marked `te_quant` are all that it adds.

Needs Megatron-Core 0.21, whose wheel ships `megatron.training`, and takes all of Megatron-LM's flags:

    torchrun --nproc-per-node 2 examples/megatron/pretrain_gpt_qat.py \\
        --quant-recipe nvfp4 --quant-recalibrate-every 50 \\
        --num-layers 2 --hidden-size 128 --num-attention-heads 4 --seq-length 64 --max-position-embeddings 64 \\
        --tensor-model-parallel-size 2 --sequence-parallel --bf16 --no-gradient-accumulation-fusion \\
        --micro-batch-size 4 --global-batch-size 8 --train-iters 100 --lr 1e-3 --eval-iters 2 --eval-interval 50 \\
        --tokenizer-type NullTokenizer --vocab-size 256 --save run --load run --save-interval 50

Run it again to resume. That starts from random weights, whose scales need recalibrating as they grow. To start
from an unquantized model, give `--pretrained-checkpoint` instead.
"""

from functools import partial

import torch
from megatron.core.datasets import utils as dataset_utils
from megatron.core.enums import ModelType
from megatron.training import get_args, pretrain
from megatron.training.argument_utils import gpt_config_from_args, pretrain_cfg_container_from_args
from megatron.training.arguments import parse_and_validate_args
from megatron.training.global_vars import set_run_config
from megatron.training.losses import language_model_loss

from te_quant.megatron import add_arguments, training_callbacks  # te_quant
from te_quant.megatron.text import read_text


class Windows(torch.utils.data.Dataset):
    """A stand-in for your own data: bytes of Python's documentation."""

    def __init__(self, text, samples):
        self.windows = torch.tensor(list(text.encode())).unfold(0, get_args().seq_length + 1, 1)
        self.starts = torch.randint(len(self.windows), (samples,), generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return len(self.starts)

    def __getitem__(self, index):
        return self.windows[self.starts[index]]


def datasets(samples, vp_stage=None):
    text = read_text(None)
    held_out = len(text) // 10
    return Windows(text[held_out:], samples[0]), Windows(text[:held_out], samples[1]), None


datasets.is_distributed = True  # every rank reads its own batches


def forward_step(data_iterator, model):
    window = next(data_iterator).cuda()
    tokens, labels = window[:, :-1].contiguous(), window[:, 1:].contiguous()
    positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
    mask = (positions[0, :, None] < positions[0])[None, None]
    return model(tokens, positions, mask, labels=labels), partial(language_model_loss, torch.ones_like(labels))


if __name__ == "__main__":
    dataset_utils.compile_helpers = lambda: None  # the wheel ships them compiled, and no Makefile
    args = parse_and_validate_args(extra_args_provider=add_arguments)  # te_quant
    config = pretrain_cfg_container_from_args(args, gpt_config_from_args(args))
    set_run_config(config)
    callbacks = training_callbacks(args, config, forward_step, datasets)  # te_quant
    pretrain(config, datasets, ModelType.encoder_or_decoder, forward_step, callbacks=callbacks)  # te_quant
