import pytest


@pytest.mark.slow
def test_the_benchmark_runs_and_agrees_with_its_hand_written_loop(capsys):
    pytest.importorskip("transformers")
    from benchmarks import training

    training.main(["--quick", "--rounds", "1"])
    rows = [line for line in capsys.readouterr().out.splitlines() if "×" in line]
    assert len(rows) == len(training.MODELS) * len(training.PENALTIES)


@pytest.mark.slow
def test_the_lora_benchmark_runs_and_agrees_with_its_loops(capsys):
    pytest.importorskip("peft")
    from benchmarks import lora

    lora.main(["--quick"])
    assert capsys.readouterr().out.count("| torchortho") == 2
