"""The ways of spreading a model over data-parallel ranks, behind one interface."""

from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from tests.support.language_models import tiny

LEARNING_RATE = 0.05
_GPT2 = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}


@contextmanager
def alone():
    """te_quant acts as it does in a single process."""
    with mock.patch.object(dist, "is_initialized", lambda: False):
        yield


class Plain:
    """`model` is what is called, and `module` what it wraps."""

    def __init__(self, kind, dtype=torch.float32, seed=0):
        torch.manual_seed(seed)
        sizes = {"vocab_size": 97, "tie_word_embeddings": True} | (
            _GPT2 if kind == "gpt2" else {"num_hidden_layers": 2}
        )
        self.model = self.module = tiny(kind, dtype, **sizes)

    def spread(self):
        self.wrap()
        self.optimizer = torch.optim.SGD(self.model.parameters(), LEARNING_RATE, momentum=0.5)
        return self

    def wrap(self):
        pass

    def step(self, ids):
        self.model.train()
        # Row by row, so that one process multiplies what two ranks do, to the last bit.
        loss = sum(self.model(row, labels=row, use_cache=False).loss for row in ids.split(1)) / len(ids)
        self.learn(loss)
        return loss.detach()

    def learn(self, loss):
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def state(self):
        return dict(zip(("model", "optimizer"), get_state_dict(self.model, self.optimizer), strict=True))

    def save(self, folder):
        dcp.save(self.state(), checkpoint_id=folder)

    def load(self, folder):
        dcp.load(state := self.state(), checkpoint_id=folder)
        set_state_dict(self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


class Ddp(Plain):
    def wrap(self):
        self.model = torch.nn.parallel.DistributedDataParallel(self.module)


class Fsdp(Plain):
    policy = MixedPrecisionPolicy()

    def units(self):
        return self.module.model.layers

    def wrap(self):
        for unit in (*self.units(), self.module):
            fully_shard(unit, mp_policy=self.policy)


class FsdpByLinear(Fsdp):
    """q_proj runs while k_proj and v_proj are in shards."""

    def units(self):
        return [module for module in self.module.model.layers.modules() if isinstance(module, torch.nn.Linear)]


class FsdpMixed(Fsdp):
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)


class Zero3(Plain):
    stage = 3

    def spread(self):
        import deepspeed

        zero = {"stage": self.stage, "stage3_param_persistence_threshold": 0, "stage3_prefetch_bucket_size": 20000}
        zero |= {"reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5, "stage3_max_reuse_distance": 0}
        config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0.0, "zero_optimization": zero}
        config |= {"bf16": {"enabled": self.module.dtype == torch.bfloat16}, "zero_allow_untested_optimizer": True}
        super().spread()
        self.model, self.optimizer, *_ = deepspeed.initialize(
            model=self.module, optimizer=self.optimizer, config=config
        )
        return self

    def learn(self, loss):
        self.model.backward(loss)
        with torch.no_grad():  # over gloo, the gather of ZeRO-2 in 0.18 fails with grad on
            self.model.step()

    def save(self, folder):
        self.model.save_checkpoint(folder)

    def load(self, folder):
        self.model.load_checkpoint(folder)


class Zero2(Zero3):
    stage = 2


class ZeroInit(Zero3):
    """Partitioned from the start, with the weights of the plain model."""

    def __init__(self, kind, seed=0):
        import deepspeed

        super().__init__(kind, seed=seed)
        plain = self.module
        with deepspeed.zero.Init(config_dict_or_path={"train_micro_batch_size_per_gpu": 1}):
            self.model = self.module = type(plain)(plain.config).eval()
        for name, buffer in self.module.named_buffers():
            buffer.data = plain.get_buffer(name)
        for name, parameter in self.module.named_parameters():
            with deepspeed.zero.GatheredParameters([parameter], modifier_rank=0):
                parameter.data.copy_(plain.get_parameter(name))
