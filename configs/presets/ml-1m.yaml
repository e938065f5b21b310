# MovieLens-1M (Harper and Konstan) as split for CoLaKG (Cui et al., 2025). For research; no redistribution.
#   train.txt, test.txt, each gzipped: data/ml-1m/ of https://github.com/ziqiangcui/CoLaKG
# Put them in DATA/ml-1m/ and convert them, in a checkout:
#   python -m benchmarks.public_data --data DATA --output TABLES ml-1m
# Then pass data.root=TABLES/ml-1m.
data:
  interactions: {path: train.tsv}
  split: {kind: given, test: test.tsv}
