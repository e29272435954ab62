"""Quantization-aware fine-tuning with the Trainer of transformers, which ends in a checkpoint for serving.

    python examples/huggingface/trainer_qat.py HuggingFaceTB/SmolLM2-135M train.txt run/ --recipe nvfp4

Run it again with the same folder to resume. For several GPUs, start it with torchrun.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

import te_quant as tq


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--recipe", default="nvfp4")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save-every", type=int, default=50)
    parser.add_argument("--sequence-length", type=int, default=256)
    parser.add_argument("--deepspeed", help="A DeepSpeed config file.")
    args = parser.parse_args(arguments)

    # These come first, so that under ZeRO-3 the model is partitioned while it loads.
    settings = TrainingArguments(
        args.output,
        max_steps=args.steps,
        save_steps=args.save_every,
        per_device_train_batch_size=4,
        learning_rate=2e-5,
        lr_scheduler_type="constant",
        gradient_checkpointing=True,
        bf16=torch.cuda.is_available(),
        deepspeed=args.deepspeed,
    )
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(settings.device)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(args.text.read_text(encoding="utf-8")).input_ids)
    if len(tokens) < args.sequence_length:
        parser.error(f"{args.text} has {len(tokens)} tokens, which is less than one sequence.")
    sequences = tokens.unfold(0, args.sequence_length, args.sequence_length)

    def forward_loop(model):
        for batch in sequences[:32].split(4):
            model(batch.to(settings.device))

    tq.quantize(model, args.recipe, forward_loop)  # on resuming, the checkpoint's scales replace these
    trainer = Trainer(model, settings, train_dataset=[{"input_ids": ids, "labels": ids} for ids in sequences])
    trainer.train(resume_from_checkpoint=get_last_checkpoint(args.output) if args.output.is_dir() else None)
    tq.export(model, args.output / "export")


if __name__ == "__main__":
    main()
