import pytest


@pytest.mark.slow
def test_the_benchmark_runs_and_agrees_with_its_hand_written_loop(capsys):
    pytest.importorskip("transformers")
    from benchmarks import training

    training.main(["--quick", "--rounds", "1"])
    rows = [line for line in capsys.readouterr().out.splitlines() if "×" in line]
    assert len(rows) == len(training.MODELS) * len(training.PENALTIES)
    training.main(["--quick", "--rounds", "1", "--mode", "prox"])
    assert capsys.readouterr().out.count("%") == len(training.MODELS) * len(training.PROXES)


@pytest.mark.slow
def test_the_structure_benchmark_runs_every_method(capsys):
    pytest.importorskip("geotorch")
    pytest.importorskip("torchao")
    from benchmarks import structure

    assert structure.main(["--quick"]) == 0
    printed = capsys.readouterr().out
    assert printed.count("geotorch") == 5 and "nan" not in printed


@pytest.mark.slow
def test_the_lora_benchmark_runs_and_agrees_with_its_loops(capsys):
    pytest.importorskip("peft")
    from benchmarks import lora

    lora.main(["--quick"])
    assert capsys.readouterr().out.count("| torchortho") == 2
