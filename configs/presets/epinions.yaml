# Epinions, all 922,267 ratings (Tang, Gao and Liu, 2012). No license is stated.
#   rating.mat, trustnetwork.mat: https://www.cse.msu.edu/~tangjili/datasetcode/truststudy.htm
# Put them in DATA/epinions/ and convert them, in a checkout:
#   python -m benchmarks.public_data --data DATA --output TABLES epinions
# Then pass data.root=TABLES/epinions.
data:
  interactions: {path: ratings.tsv}
  follows: {path: follows.tsv}
