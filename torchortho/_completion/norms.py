"""The norms that completion supports, and the reduction of the box norm to the k-support norm.

‖W‖²_box is the least ‖E‖²_F/a + ‖L‖²_(k)/(b − a) over W = E + L. Under the squared penalty the
best E is a share a/(α + a) of L's residual at the observed entries, and 0 elsewhere. What remains
is α/(α + a) times a k-support problem for L, of strength (α + a)/(b − a).
"""

from typing import NamedTuple

from torchortho.penalties._box import BoxNorm
from torchortho.penalties._k_support import KSupportNorm
from torchortho.penalties._spectral import Spectral


class Family(NamedTuple):
    """A (k, p)-support norm, or if a > 0 or b ≠ 1 a box norm, of the singular values."""

    k: float
    p: float
    a: float
    b: float
    squared: bool

    @classmethod
    def of(cls, penalty: object) -> "Family":
        if isinstance(penalty, Spectral):
            base, squared = penalty.base, bool(penalty.squared)
            if type(base) is BoxNorm:
                return cls(float(base.k), 2.0, float(base.a), float(base.b), squared)
            if type(base) is KSupportNorm:
                return cls(float(base.k), float(base.p), 0.0, 1.0, squared)
        raise TypeError(
            "penalty must be a TraceNorm, SpectralKSupportNorm or SpectralBoxNorm, a Spectral of a "
            f"KSupportNorm or BoxNorm, or a list of those; got {penalty!r}."
        )

    def reduced(self, alpha: float) -> float:
        """The k-support strength that stands for the squared penalty at ``alpha``."""
        return (alpha + self.a) / (self.b - self.a)

    def restored(self, reduced: float) -> float:
        return reduced * (self.b - self.a) - self.a
