# Gowalla as split for NGCF and LightGCN (data of Cho, Myers and Leskovec, 2011).
#   s_adj_mat.npz, and test.txt gzipped: data/gowalla/ of https://github.com/gusye1234/LightGCN-PyTorch
# Put them in DATA/gowalla/ and convert them, in a checkout:
#   python -m benchmarks.public_data --data DATA --output TABLES gowalla
# Then pass data.root=TABLES/gowalla.
data:
  interactions: {path: train.tsv}
  split: {kind: given, test: test.tsv}
