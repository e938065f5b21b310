"""Fits Cornac's BPR and serves it with Cornac's own Flask app. Run it in its environment, in a temporary directory.

`python cornac_server.py TRAIN` reads a TSV file with `user` and `item` columns, and prints its port once it listens.
"""

import logging
import os
import sys
from contextlib import redirect_stdout

import pandas as pd
from cornac.data import Dataset
from cornac.models import BPR
from werkzeug.serving import make_server

EMBEDDING_DIM = 64


def main() -> None:
    rows = pd.read_csv(sys.argv[1], sep="\t", dtype=str).assign(rating=1.0)[["user", "item", "rating"]]
    with redirect_stdout(sys.stderr):
        model = BPR(k=EMBEDDING_DIM, seed=0).fit(Dataset.from_uir(rows.values.tolist()))
        os.environ["MODEL_PATH"] = model.save(os.path.abspath("saved"), save_trainset=True)
        os.environ["MODEL_CLASS"] = "cornac.models.BPR"
        from cornac.serving.app import app  # The import loads the model.

    logging.getLogger("werkzeug").setLevel(logging.ERROR)  # Hearsay's server logs no requests either.
    server = make_server("127.0.0.1", 0, app, threaded=True)  # What `flask run` starts.
    print(server.port, flush=True)
    server.serve_forever()


if __name__ == "__main__":
    main()
