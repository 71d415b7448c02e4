import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from reproductions.ratings import split, synthetic


@pytest.mark.parametrize("train", [0.5, 8])
def test_split_partitions_the_ratings(train):
    ratings = synthetic((40, 60), 1200, 2)
    parts = split(ratings, train, seed=0)
    assert len(np.unique(np.vstack([part.pairs for part in parts]), axis=0)) == 1200
    assert sum(len(part.values) for part in parts) == 1200 and len(parts.validation.values) == 120
    wanted = np.ceil(np.bincount(ratings.pairs[:, 0]) / 2) if train < 1 else 8
    np.testing.assert_array_equal(np.bincount(parts.train.pairs[:, 0]), wanted)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["completion", "completion_speed", "completion_scale"])
def test_quick_mode(name):
    command = [sys.executable, "-m", f"benchmarks.{name}", "--quick"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "RMSE" in result.stdout and "nan" not in result.stdout
