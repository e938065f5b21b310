# Amazon-Book as split for KGCL (Yang et al., 2022; data of He and McAuley), without its knowledge graph.
#   train.txt, test.txt, each gzipped: data/amazon-book/ of https://github.com/yuh-yang/KGCL-SIGIR22
# Put them in DATA/amazon-book-kgcl/ and convert them, in a checkout:
#   python -m benchmarks.public_data --data DATA --output TABLES amazon-book-kgcl
# Then pass data.root=TABLES/amazon-book-kgcl.
data:
  interactions: {path: train.tsv}
  split: {kind: given, test: test.tsv}
