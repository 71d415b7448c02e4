"""A compressed model that any release stored opens in this one, with the same output."""

import json
import shutil

import pytest

from tests.stored import compressed
from tests.stored.write import HERE, folder
from torchortho._core import storage

pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")
CURRENT = folder(storage.current()) / "compressed"


@pytest.mark.parametrize(
    "place", sorted(HERE.glob("*/compressed/*")), ids=lambda place: str(place.relative_to(HERE))
)
def test_it_opens_and_gives_the_recorded_output(place):
    expected = json.loads((place / "expected.json").read_text())
    assert compressed.observe(place) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", compressed.NAMES)
def test_what_is_stored_today_has_the_keys_of_the_current_format(name, tmp_path):
    compressed.save(name, tmp_path / name)
    old, new = (safetensors.load_file(f / name / "model.safetensors") for f in (CURRENT, tmp_path))
    assert {k: v.ndim for k, v in old.items()} == {k: v.ndim for k, v in new.items()}
    assert {int(v) for v in new.values() if v.ndim == 0} == {storage.current()}


@pytest.mark.parametrize("name", compressed.NAMES)
def test_a_later_format_is_refused(name, tmp_path):
    place = shutil.copytree(CURRENT / name, tmp_path / name)
    state = safetensors.load_file(CURRENT / name / "model.safetensors")
    later = {key: value + 1 if value.ndim == 0 else value for key, value in state.items()}
    safetensors.save_file(later, place / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match=f"stored in format {storage.current() + 1}"):
        compressed.observe(place)
