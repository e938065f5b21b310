"""Write seeded, skewed synthetic tables of any size, and print the path of a config that reads them."""

import argparse
from pathlib import Path

from benchmarks.datasets.synthetic import write_tables


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generated", description=__doc__)
    parser.add_argument("rows", type=int, help="number of interactions")
    parser.add_argument("directory", type=Path, help="output directory")
    arguments = parser.parse_args()
    print(write_tables(arguments.directory, arguments.rows))


if __name__ == "__main__":
    main()
