import numpy as np
import pytest
import scipy.sparse
import torch

import torchortho as to
from torchortho.couplings import groups, tree


def test_a_tree_couples_each_node_to_all_its_ancestors():
    expected = [[4, 0.5, 0.5, 0.5], [0.5, 2, 0.5, 0], [0.5, 0.5, 1, 0], [0.5, 0, 0, 1]]
    for parents in ({"a": "top", "b": "a", "c": "b", "d": "a"}, [-1, 0, 1, 0], [None, 0, 1, 0]):
        assert tree(parents, strength=0.5).dense().tolist() == expected


@pytest.mark.parametrize("seed", range(20))
def test_groups_know_their_least_eigenvalue(seed):
    random = np.random.default_rng(seed)
    within, between, gamma = random.choice([0, 0.5, 1, 3], 3)
    coupling = groups(random.integers(0, 6, 9), within=within, between=between, gamma=gamma)
    K = coupling.dense().numpy()
    for comparison, matrix in [(False, K), (True, 2 * np.diag(K.diagonal()) - K)]:
        expected = np.linalg.eigvalsh(matrix)[0]
        assert coupling.least_eigenvalue(comparison=comparison) == pytest.approx(
            expected, abs=1e-12
        )


def test_k_can_be_any_kind_of_matrix_and_is_copied(device):
    rows, W = [[2, 1], [1, 0]], torch.tensor([[1.0, 2.0], [-3.0, 1.0]], device=device)
    tensor = torch.tensor(rows, device=device)
    for K in (
        rows,
        np.array(rows),
        tensor,
        tensor.bfloat16(),
        scipy.sparse.csr_array(np.array(rows)),
    ):
        assert to.Orthogonality(K)(W) == to.functional.orthogonality(W, K) == 6
    penalty = to.Orthogonality(tensor)
    tensor.zero_()
    assert penalty(W) == 6


def test_a_first_call_in_inference_mode_does_not_spoil_training(device):
    penalty, W = to.DisjointSupport(groups([0, 0, 1])), torch.ones(3, 2, device=device)
    with torch.inference_mode():
        assert penalty(W) == 5
        penalty.prox(W, 0.5)
    W.requires_grad_()
    (penalty(W) + penalty.prox(W, 0.5).sum()).backward()
    assert W.grad[:, 0].tolist() == pytest.approx([2.5, 2.5, 1 + 2 / 3])


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: tree({"a": "b", "b": "c", "c": "b"}), ValueError, "cycle through 'b'"),
        (lambda: tree({"a": "a"}), ValueError, "cycle"),
        (lambda: tree({"animal": "root", "cat": "anmial"}), ValueError, "nor 'anmial'"),
        (lambda: tree({torch.tensor(1): 0, torch.tensor(1): 0}), ValueError, "child twice"),
        (lambda: tree({}), ValueError, "empty"),
        (lambda: tree([-1, 5]), ValueError, r"parents\[1\] is 5"),
        (lambda: tree([-1], strength=-1), ValueError, "strength"),
        (lambda: groups([]), ValueError, "empty"),
        (lambda: groups(4), TypeError, "one entry per row"),
        (lambda: groups([[0, 1], [2]]), TypeError, "flat"),
        (lambda: groups([0.0, float("nan")]), ValueError, "NaN"),
        (lambda: groups([0, 1], between=-1), ValueError, "between"),
    ],
)
def test_bad_structures(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_nodes_and_labels_that_are_tensors_count_by_value():
    assert torch.equal(groups(list(torch.tensor([0, 0, 1]))).dense(), groups([0, 0, 1]).dense())
    parents = torch.tensor([-1, 0, 1])
    for given in (list(parents), dict(zip(torch.arange(3), parents, strict=True))):
        assert torch.equal(tree(given).dense(), tree([-1, 0, 1]).dense())


def test_a_tree_given_from_parent_to_children_is_refused():
    with pytest.raises(TypeError, match="each child to its one parent"):
        tree({"animal": ["cat", "dog"]})
