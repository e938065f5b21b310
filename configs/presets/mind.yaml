# MIND (Wu et al., ACL 2020), from https://msnews.github.io/. For non-commercial research.
# Pass the directory that holds behaviors.tsv and news.tsv, gzipped or not, as data.root=DIRECTORY.
data:
  interactions: {path: "behaviors.tsv*", format: mind}
  items: {path: "news.tsv*", format: mind, attributes: [category, subcategory]}
model: {name: dkn}
