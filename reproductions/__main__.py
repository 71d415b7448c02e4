"""Reproduce the experiments of Vervier et al., then those of McDonald, Pontil and Stamos."""

from reproductions import mcdonald, vervier
from reproductions._common import options

if __name__ == "__main__":
    given = options(__doc__, data=True).parse_args()
    vervier.reproduce(given)
    mcdonald.reproduce(given)
