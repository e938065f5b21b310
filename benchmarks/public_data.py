"""Convert public datasets from adjacency lists, sparse matrices or MATLAB files to TSV files in OUTPUT/NAME/."""

import argparse
from pathlib import Path

from benchmarks.datasets.interactions import CONVERTIBLE_DATASETS, convert_dataset
from configs.errors import exit_on_user_error


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.public_data", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="has a directory for each dataset")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("names", nargs="*", default=list(CONVERTIBLE_DATASETS), help="default: %(default)s")
    arguments = parser.parse_args()
    with exit_on_user_error():
        for name in arguments.names:
            print(*convert_dataset(name, arguments.data, arguments.output), sep="\n")


if __name__ == "__main__":
    main()
