"""The norms that completion supports, and the reduction of the box norm to the k-support norm.

‖W‖²_box is the least ‖E‖²_F/a + ‖L‖²_(k)/(b − a) over W = E + L. Under the squared penalty the
best E is a share a/(α + a) of L's residual at the observed entries, and 0 elsewhere. What remains
is α/(α + a) times a k-support problem for L, of strength (α + a)/(b − a).
"""

from typing import NamedTuple

from torchortho.penalties._base import Penalty
from torchortho.penalties._traits import traits_of


class Family(NamedTuple):
    """A (k, p)-support norm, or if a > 0 or b ≠ 1 a box norm, of the singular values."""

    k: float
    p: float
    a: float
    b: float
    squared: bool

    @classmethod
    def of(cls, penalty: object) -> "Family":
        traits = traits_of(penalty) if isinstance(penalty, Penalty) else None
        if traits and traits.family and traits.item_axes == 2 and traits.family.mean_weight is None:
            return cls(*traits.family[:5])
        raise TypeError(
            "penalty must be a TraceNorm, SpectralKSupportNorm or SpectralBoxNorm, a Spectral of a "
            f"KSupportNorm or BoxNorm, or a list of those; got {penalty!r}."
        )

    def reduced(self, alpha: float) -> float:
        """The k-support strength that stands for the squared penalty at ``alpha``."""
        return (alpha + self.a) / (self.b - self.a)

    def restored(self, reduced: float) -> float:
        return reduced * (self.b - self.a) - self.a
