"""Time the LoRA penalties on a PEFT model beside hand-written loops: value and gradient.

These are the 224 adapted layers of a 7B model, with an eighth adapter of rank 8 in training.
"""

from collections.abc import Callable, Sequence

import peft
import torch
from torch import Tensor, nn

import torchortho
from benchmarks import _handwritten as by_hand
from benchmarks._command import Floors, command
from benchmarks._harness import describe, race, table
from torchortho.training import LoRARegularizer

RANK, EARLIER = 8, 7


def adapted(count: int, width: int, device: str) -> tuple[nn.Module, list[nn.Module]]:
    """Return a PEFT model and its LoRA layers. The base weights, never read, hold no memory."""
    base = nn.Sequential(*[nn.Linear(width, width, False, "meta") for _ in range(count)])
    for layer in base:
        layer.weight = nn.Parameter(torch.zeros((), device=device).expand(width, width))
    config = peft.LoraConfig(
        r=RANK, lora_alpha=2 * RANK, target_modules=r"\d+", init_lora_weights=False
    )
    model = peft.get_peft_model(base, config, "new")
    for index in range(EARLIER):
        model.add_adapter(f"old{index}", config)
    model.set_adapter("new")
    return model, list(base)


def compare(
    title: str,
    losses: dict[str, Callable[[], Tensor]],
    leaves: Sequence[Tensor],
    device: str,
    floors: Floors,
    products: Callable[[], object] | None = None,
) -> list[dict[str, str]]:
    """Check that all agree with the first, which is torchortho, and then time them."""
    with torch.no_grad():
        ours, *others = (loss() for loss in losses.values())
    for value in others:
        torch.testing.assert_close(value, ours, rtol=1e-4, atol=0)
    runs = {name: lambda f=f: torch.autograd.grad(f(), leaves) for name, f in losses.items()}
    if products:
        runs["the two batched matrix products alone"] = products
    times = race(runs, device, rounds=7)
    for name in list(losses)[1:]:
        floors.at_least(2, f"{title}: speed-up over the {name}", times[name] / times["torchortho"])
    return [
        {
            "penalty": title,
            "code": name,
            "ms": f"{1e3 * seconds:.1f}",
            "time / torchortho": f"{seconds / times['torchortho']:.2f}",
        }
        for name, seconds in times.items()
    ]


def main(arguments: list[str] | None = None) -> None:
    options, floors = command(__doc__).parse_args(arguments), Floors()
    count, width = (4, 64) if options.quick else (224, 4096)
    torch.manual_seed(0)
    model, layers = adapted(count, width, options.device)
    As = [layer.lora_A["new"].weight for layer in layers]
    Bs = [layer.lora_B["new"].weight for layer in layers]
    earlier = [[layer.lora_A[f"old{i}"].weight for i in range(EARLIER)] for layer in layers]
    joined = [torch.cat(group) for group in earlier]
    scaling = layers[0].scaling["new"]

    def loop_over_layers() -> Tensor:
        return sum(map(by_hand.cross, As, joined))

    def loop_over_adapters() -> Tensor:
        pairs = zip(As, earlier, strict=True)
        return sum(by_hand.cross(A, V) for A, group in pairs for V in group)

    stacked, frozen = torch.stack(As).detach(), torch.stack(joined)
    out = torch.empty_like(stacked)

    def products() -> Tensor:
        return torch.bmm(torch.bmm(stacked, frozen.mT), frozen, out=out)

    def loop_with_qr() -> Tensor:
        return scaling * sum(map(by_hand.product_trace_norm, Bs, As))

    crossed = {
        "torchortho": LoRARegularizer(model, torchortho.Orthogonality(), alpha=1.0),
        "loop, earlier rows joined beforehand": loop_over_layers,
        "loop over layers and adapters": loop_over_adapters,
    }
    product = {
        "torchortho": LoRARegularizer(model, torchortho.TraceNorm(), alpha=1.0),
        "loop of two QRs and an SVD": loop_with_qr,
    }
    rows = compare("orthogonality", crossed, As, options.device, floors, products)
    rows += compare("trace norm of B A", product, As + Bs, options.device, floors)
    print(describe(options.device))
    print(f"{count} layers, {RANK} × {width} against {RANK * EARLIER} × {width}, float32")
    print(table(rows))
    if options.check:
        floors.enforce()


if __name__ == "__main__":
    main()
