"""Given a trained model and a few steps to spend, compare spending them before and after the cut.

    python cutting_pretrained.py --data FOLDER [--bfloat16]
    python cutting_pretrained.py --quick

The model, the text and the tuning are those of training_for_size.py. The model is first trained
with AdamW alone, and is then brought to a quarter of its parameters in a fifth as many steps.
"""

import argparse
import copy
import functools

import torch
from language_model import adamw, batches, load, parse, score, train
from torch import Tensor, nn
from training_for_size import FACTORS, Run, pretrain, regularize, smaller
from tuning import Setting, climb, describe, mean_and_error

SHARE = 1 / 4
PRETRAINING = {"lr": 1e-2, "decay": 0.3}
#: For each way, the method that trains before the cut, and where the search for its setting begins.
WAYS = {
    "cut, then train": (None, {"lr": 3e-3}),
    "train under Rank, then cut": ("Rank", {"lr": 3e-3}),
    "train under the trace norm, then cut": ("trace norm", {"lr": 3e-3, "alpha": 3.2e-3}),
}


def main() -> None:
    options, protocol = parse(argparse.ArgumentParser(description=__doc__.splitlines()[0]))
    texts = load(options.data)
    torch.set_num_threads(1)

    @functools.cache
    def pretrained(seed: int) -> tuple[nn.Module, list[Tensor]]:
        """Return the trained model, and the batches for the steps that follow."""
        data = list(batches(texts["train"], protocol.steps * 6 // 5, seed, protocol))
        model = pretrain(Run("AdamW", seed, None, **PRETRAINING), data[: protocol.steps], protocol)
        return model, data[protocol.steps :]

    def measure(method: str | None, setting: Setting, seed: int) -> float:
        model, data = pretrained(seed)
        model = copy.deepcopy(model) if method else smaller(model, "compress", SHARE, data[:16])
        optimizer = adamw(model, setting["lr"], 0.0, protocol)
        run = Run(method or "AdamW", seed, SHARE, **setting)
        regs = regularize(model, optimizer, run, ramp=len(data) // 2)
        train(model, optimizer, data, protocol)
        for reg in regs:
            reg.finish()
        small = smaller(model, "compress", SHARE, data[:16]) if method else model
        return score(small, texts, seed, protocol)

    def merit(method: str | None, setting: Setting) -> float:
        return -measure(method, setting, 0)

    seeds = range(1, protocol.seeds + 1)
    models = [pretrained(seed) for seed in seeds]
    cut = [smaller(model, "compress", SHARE, data[:16]) for model, data in models]
    print(f"Test loss in nats a character: mean ± standard error of {protocol.seeds} seeds")
    for name, own in ("uncut", [model for model, _ in models]), ("cut alone", cut):
        losses = [score(model, texts, seed, protocol) for seed, model in enumerate(own, 1)]
        print(f"{name:38}{mean_and_error(losses, 3)}", flush=True)
    for name, (method, first) in WAYS.items():
        setting = climb(functools.partial(merit, method), first, FACTORS, protocol.margin)
        losses = [measure(method, setting, seed) for seed in seeds]
        print(f"{name:38}{mean_and_error(losses, 3)}  {describe(setting)}", flush=True)


if __name__ == "__main__":
    main()
