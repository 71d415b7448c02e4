"""What any release stored opens in this one, and gives the values that it gave then."""

import io
import pickle
from types import SimpleNamespace

import pytest
import torch

import torchortho
from tests.stored import cases, runs
from tests.stored.write import folder, observe, recorded
from torchortho import training
from torchortho._core import storage

FOLDERS = [folder(number) for number in range(1, storage.current() + 1)]
FIXTURES = [
    pytest.param(place / name, expected, id=f"{place.name}/{name}")
    for place in FOLDERS
    for name, expected in recorded(place).items()
]
CHECKPOINTS = [fixture for fixture in FIXTURES if fixture.values[0].suffix == ".pt"]


def agrees(found, expected):
    """Compare nested values, numbers to 1e-6. A later release may add keys."""
    if isinstance(expected, dict):
        return all(key in found and agrees(found[key], value) for key, value in expected.items())
    if isinstance(expected, list):
        return len(found) == len(expected) and all(map(agrees, found, expected))
    if isinstance(expected, float):
        return found == pytest.approx(expected, rel=1e-6, abs=1e-6, nan_ok=True)
    return found == expected


#: These hold the state of a prox step that took other strides. They are tested by where they lead.
OTHER_STRIDES = [
    FOLDERS[0] / f"{name}.pt"
    for name in (
        "ProxAdam",
        "ProxAdam-bfloat16",
        "ProxSGD",
        "Regularizer-layers",
        "Regularizer-prox",
        "Regularizer-prox-warm",
    )
]


@pytest.mark.parametrize("path", OTHER_STRIDES, ids=lambda path: path.stem)
def test_a_prox_of_the_first_release_loads_whole_and_goes_on_to_the_optimum(path):
    saved, parts, fresh = torch.load(path), *(runs.RUNS[path.stem]() for _ in "ab")
    for key, state in saved.items():
        parts[key].load_state_dict(state)
    found, expected = (dict(state["state"]) for state in (parts[key].state_dict(), saved[key]))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    for run in (parts, fresh):
        runs.train(run, 250)
    close = 2e-2 if "bfloat16" in path.stem else 1e-4
    torch.testing.assert_close(
        *(run["model"].state_dict() for run in (parts, fresh)), atol=close, rtol=0
    )


@pytest.mark.parametrize(
    ("path", "expected"), [each for each in FIXTURES if each.values[0] not in OTHER_STRIDES]
)
def test_it_opens_and_gives_the_recorded_values(path, expected):
    found = observe(path)
    assert {k: found.get(k) for k, v in expected.items() if not agrees(found, {k: v})} == {}


@pytest.mark.parametrize(("path", "expected"), CHECKPOINTS)
def test_the_recorded_values_depend_on_the_state(path, expected):
    weights = {"model": torch.load(path)["model"]}
    found = cases.plain(runs.observe_run(runs.RUNS[path.stem](), weights))
    assert not agrees(found, {key: expected[key] for key in weights["model"]})


def test_the_current_format_has_a_fixture_for_every_class():
    stored = {name.rpartition(".")[0] for name in recorded(FOLDERS[-1])}
    assert stored == {*cases.OBJECTS, *runs.RUNS}, "Run python -m tests.stored.write."
    modules = torchortho.constraints, torchortho.optim, torchortho.estimators, torchortho.losses
    classes = {name for module in modules for name in module.__all__} - {"Constraint", "Loss"}
    for name in torchortho.__all__:
        kind = getattr(torchortho, name)
        if isinstance(kind, type) and issubclass(kind, storage.Versioned):
            classes.add(name)
    assert classes - {name.partition("-")[0] for name in stored} == set()


def keys(saved):
    """Return the names in an optimizer's or a regularizer's state, less those that torch adds."""
    groups = [set(group) - {"differentiable"} for group in saved.get("param_groups", [])]
    entries = {
        owner: {key: getattr(value, "shape", None) for key, value in own.items()}
        for owner, own in dict(saved["state"]).items()
    }
    return set(saved), groups, entries


@pytest.mark.parametrize("name", [*cases.OBJECTS, *runs.RUNS])
def test_what_is_stored_today_has_the_keys_of_the_current_format(name):
    """The recorded values need not show the loss of a key, such as a warm start's."""
    if name in runs.RUNS:
        states = torch.load(FOLDERS[-1] / f"{name}.pt"), runs.checkpoint(name)
        old, new = (keys(list(run.values())[-1]) for run in states)
    else:
        objects = pickle.loads((FOLDERS[-1] / f"{name}.pkl").read_bytes()), cases.OBJECTS[name][0]()
        old, new = (set(one.__getstate__()) - set(vars(torch.nn.Module())) for one in objects)
    assert old == new, "A stored key has changed, which needs a migration; see CONTRIBUTING.md."


@pytest.mark.parametrize("name", cases.OBJECTS)
def test_a_pickle_rests_on_no_private_layout_of_another_library(name):
    """torch and NumPy keep their old pickles readable; scikit-learn, for one, does not."""
    packages = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            packages.add(module.partition(".")[0])
            return super().find_class(module, name)

    Recorder(io.BytesIO((FOLDERS[-1] / f"{name}.pkl").read_bytes())).load()
    assert packages <= {"builtins", "collections", "numpy", "torch", "torchortho"}


@pytest.mark.parametrize("name", sorted(recorded(FOLDERS[-1])))
def test_a_later_release_can_migrate_it_and_this_one_refuses_the_result(name, monkeypatch):
    path, owners = FOLDERS[-1] / name, []

    def migrate(owner, state):
        assert storage.KEY not in state
        owners.append(owner.__name__)
        return state

    def load(data):
        if path.suffix == ".pkl":
            return pickle.loads(data)
        key, state = list(torch.load(io.BytesIO(data)).items())[-1]
        part = runs.RUNS[path.stem]()[key]
        part.load_state_dict(state)
        return {key: part.state_dict()}

    with monkeypatch.context() as later:
        later.setattr(storage, "MIGRATIONS", [*storage.MIGRATIONS, migrate])
        opened, file = load(path.read_bytes()), io.BytesIO()
        assert owners[-1] == path.stem.partition("-")[0] or path.stem in cases.COUPLINGS
        (pickle.dump if path.suffix == ".pkl" else torch.save)(opened, file)
        count = len(owners)
        load(file.getvalue())
        assert len(owners) == count > 0
    with pytest.raises(ValueError, match=f"stored in format {len(FOLDERS) + 1}"):
        load(file.getvalue())


def test_what_a_migration_returns_is_what_is_loaded(monkeypatch):
    def migrate(owner, state):
        if owner is torchortho.DisjointSupport:
            return {**state, "gamma": 0.5}
        groups = [{**group, "alpha": 0.75} for group in state["param_groups"]]
        return {**state, "param_groups": groups}

    optimizer = runs.RUNS["ProxSGD"]()["optimizer"]
    state, penalty = optimizer.state_dict(), pickle.dumps(torchortho.DisjointSupport(gamma=2))
    monkeypatch.setattr(storage, "MIGRATIONS", [*storage.MIGRATIONS, migrate])
    optimizer.load_state_dict(state)
    assert optimizer.param_groups[0]["alpha"] == 0.75
    assert pickle.loads(penalty)(torch.ones(1, 1)) == 0.25


@pytest.mark.slow
@pytest.mark.parametrize("place", FOLDERS, ids=lambda place: place.name)
def test_the_trainers_callbacks_find_the_state_in_an_old_checkpoint(place, tmp_path):
    pytest.importorskip("transformers")
    pytest.importorskip("lightning")
    saved = torch.load(place / "Regularizer-prox.pt")["regularizer"]
    regularizer = runs.RUNS["Regularizer-prox"]()["regularizer"]
    assert training.LightningCallback(regularizer, "prox").state_key == "torchortho.baeb770f"

    (tmp_path / "checkpoint-3").mkdir()
    torch.save(saved, tmp_path / "checkpoint-3" / "regularizer-baeb770f.pt")
    training.HuggingFaceCallback(regularizer, "prox").on_train_begin(
        SimpleNamespace(output_dir=tmp_path, resume_from_checkpoint=None),
        SimpleNamespace(global_step=3),
        None,
        optimizer=torch.optim.SGD(regularizer._run.selection.model.parameters()),
    )
    assert regularizer.steps == 3
    assert len(regularizer.state_dict()["state"]) == 3
