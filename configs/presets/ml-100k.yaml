# MovieLens-100K (Harper and Konstan) with KB4Rec's Freebase graph (Zhao et al.). For research; no redistribution.
#   ml-100k.inter, ml-100k.kg, ml-100k.link: recbole/dataset_example/ml-100k/ of https://github.com/RUCAIBox/RecBole
# In the copy that we measured, the links do not match the films. See docs/benchmarks.md.
# Put them in one directory, and pass it as data.root=DIRECTORY.
data:
  interactions:
    path: ml-100k.inter
    user: user_id:token
    item: item_id:token
    rating: rating:float
    time: timestamp:float
  triples: {path: ml-100k.kg, head: "head_id:token", relation: "relation_id:token", tail: "tail_id:token"}
  item_entities: {path: ml-100k.link, item: "item_id:token", entity: "entity_id:token"}
