"""Reproduce the experiments of Vervier et al., then those of McDonald, Pontil and Stamos."""

import importlib

from reproductions._common import options


def main(arguments: list[str] | None = None) -> None:
    given = options(__doc__, data=True).parse_args(arguments)
    shared = ["--output", str(given.output), *(["--quick"] if given.quick else [])]
    data = [] if given.data is None else ["--data", str(given.data)]
    for paper, own in (("vervier", []), ("mcdonald", data)):
        importlib.import_module(f"reproductions.{paper}").main(shared + own)


if __name__ == "__main__":
    main()
