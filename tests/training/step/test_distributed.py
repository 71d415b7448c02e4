"""DDP and FSDP2 on gloo ranks. The cases are in ranks.py, and share their processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed as dist

if not (dist.is_available() and dist.is_gloo_available()):
    pytest.skip("needs torch.distributed with gloo", allow_module_level=True)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("size", [2, 4])
def test_the_ranks_end_with_the_weights_of_one_process(size, tmp_path):
    from tests.training.step.ranks import BY_SIZE

    program = sys.executable, "-m", "tests.training.step.ranks"

    def launch(rank):
        settings = {
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            "MASTER_ADDR": "127.0.0.1",
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": "1",
            "RANK": str(rank),
            "LOCAL_RANK": str(rank),
            "WORLD_SIZE": str(size),
            "LOCAL_WORLD_SIZE": str(size),
        }
        with (tmp_path / f"log.{rank}").open("w") as log:
            return subprocess.Popen(
                [*program, str(tmp_path), str(rank), str(size)],
                cwd=Path(__file__).parents[3],
                env=os.environ | settings,
                stdout=log,
                stderr=log,
            )

    ranks = [launch(rank) for rank in range(size)]
    try:
        codes = [process.wait(timeout=900) for process in ranks]
    finally:
        for process in ranks:
            process.kill()
            process.wait()
    outcomes = {
        path.name: path.read_text() if path.exists() else "did not run"
        for path in (tmp_path / f"{name}.{rank}" for name in BY_SIZE[size] for rank in range(size))
    }
    failures = [f"{name}: {text}" for name, text in outcomes.items() if text != "passed"]
    assert not failures, "\n".join([*failures, (tmp_path / "log.0").read_text()[-3000:]])
    assert codes == [0] * size
