"""Check every CUDA path against float64, check graph capture, and race hand-written autograd.

The results file is rewritten after every case. The exit status is 1 if a case was wrong, failed or
did not run, or with --check if a race was short of its floor.
"""

import argparse
import importlib.util
import json
import os
import sys
import time
from functools import partial
from pathlib import Path

import torch

from benchmarks._command import command
from benchmarks.gpu import catalogue, floors, report, runner
from benchmarks.gpu.problems import Machine


def _parser() -> argparse.ArgumentParser:
    parser = command(__doc__, device=False)
    parser.prog = "python -m benchmarks.gpu"
    add = parser.add_argument
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu implies --quick")
    add("--tune", action="store_true", help="sweep the kernels' settings instead")
    add("--only", default="", help="run the cases whose name holds this")
    add("--headline", action="store_true", help="run only the first, most telling races")
    add("--no-compile", action="store_true", help="skip the compiled baseline")
    add("--minutes", type=float, default=7.5, help="start nothing, and end everything, after this")
    add("--output", type=Path, help="default: gpu-results.json, or gpu-tuning.json")
    return parser


def main(arguments: list[str] | None = None) -> int:
    start, parser = time.monotonic(), _parser()
    options = parser.parse_args(arguments)
    cpu, triton = options.device == "cpu", importlib.util.find_spec("triton") is not None
    if not cpu and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device; pass --device cpu to check the code without one")
    if cpu and options.check:
        parser.error("the floors are set for a GPU, so --check needs --device cuda")
    if options.tune and not triton:
        parser.error("--tune needs Triton, which is not installed")
    if not triton:
        print("Triton is not installed, so its kernels are left out.", file=sys.stderr)
    # The workers inherit this, and Triton reads it as they import it.
    os.environ["TRITON_INTERPRET"] = str(int(cpu))
    machine = Machine(options.device, options.quick or cpu, triton, not options.no_compile)
    phases = [
        phase._replace(names=[name for name in phase.names if options.only in name])
        for phase in catalogue.phases(machine, options.tune)
    ]
    if options.headline:
        phases = phases[:1]
    if not any(phase.names for phase in phases):
        parser.error(f"no case's name holds {options.only!r}")
    phases[0].names.insert(0, "hardware")

    output = options.output or Path("gpu-tuning.json" if options.tune else "gpu-results.json")
    output.parent.mkdir(parents=True, exist_ok=True)
    rows: report.Rows = {}
    for phase in phases:
        for name, row in runner.run(
            partial(catalogue.cases, machine),
            phase.names,
            workers=phase.workers,
            deadline=start + 60 * options.minutes * phase.share,
            timeout=60 * options.minutes / 3,
        ):
            rows[name] = row
            results = {**machine._asdict(), "cases": rows}
            output.write_text(json.dumps(results, indent=1, ensure_ascii=False), encoding="utf-8")
            elapsed = time.monotonic() - start
            print(f"{elapsed:4.0f} s  {name}: {report.fault(row) or 'ok'}", file=sys.stderr)
    print(report.render(rows))
    if machine.quick:
        print("A quick run checks the code; its times mean nothing.")
    print(f"Results are in {output}.")
    if options.check:
        floors.of(rows).enforce()
    return int(any(map(report.fault, rows.values())))


if __name__ == "__main__":
    sys.exit(main())
