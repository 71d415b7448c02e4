import pytest

from torchortho.__main__ import main


@pytest.mark.slow
def test_each_penalty_delivers_its_structure(tmp_path, capsys, device):
    pytest.importorskip("matplotlib")
    main(["--output", str(tmp_path / "demo.png"), "--device", str(device)])
    rows = {
        line[:10].strip(): [float(cell.rstrip("%")) for cell in line[10:].split()]
        for line in capsys.readouterr().out.splitlines()
        if line.endswith("%")
    }
    accuracy, cosine, rank, overlap = range(4)
    assert all(row[accuracy] > 94 for row in rows.values())
    assert rows["orthogonal"][cosine] < 1e-6 < 0.3 < rows["no penalty"][cosine]
    assert rows["low rank"][rank] < 16 < rows["no penalty"][rank]
    assert rows["disjoint"][overlap] < 1 < 95 < rows["no penalty"][overlap]
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "arguments",
    [
        ["--steps", "0"],
        ["--device", "abacus"],
        ["--output", "no/such/a.png"],
        ["--output", "a.txt"],
    ],
)
def test_bad_options_are_refused_before_training(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert f"error: {arguments[0]}" in capsys.readouterr().err
