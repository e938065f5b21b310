# The sample of Bing News that comes with DKN (Wang, Zhang, Xie and Guo, 2018). It is too small to judge a model by.
#   raw_train.txt, raw_test.txt: data/news/ of https://github.com/hwwang55/DKN
# Put them in one directory, and pass it as data.root=DIRECTORY. An article has no ID but its title.
data:
  interactions: {path: raw_train.txt, columns: [user, item, label, entities]}
  items: {path: "raw_*.txt", columns: [user, title, label, entities], item: title}
  split: {kind: given, test: raw_test.txt}
model: {name: dkn}
