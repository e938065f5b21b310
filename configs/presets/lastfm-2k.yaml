# Last.FM (HetRec 2011; Cantador, Brusilovsky and Kuflik). For non-commercial use.
#   user_artists.dat, user_friends.dat, user_taggedartists.dat:
#     https://files.grouplens.org/datasets/hetrec2011/hetrec2011-lastfm-2k.zip
#   kgcn/kg.txt, kgcn/item_index2entity_id.txt: data/music/ of https://github.com/hwwang55/KGCN (Wang et al., 2019)
# Put them in one directory, and pass it as data.root=DIRECTORY.
data:
  interactions: {path: user_artists.dat, user: userID, item: artistID, weight: weight}
  follows: {path: user_friends.dat, follower: userID, followee: friendID, mutual: true}
  tags: {path: user_taggedartists.dat, user: userID, item: artistID, tag: tagID}
  triples: {path: kgcn/kg.txt, columns: [head, relation, tail]}
  item_entities: {path: kgcn/item_index2entity_id.txt, columns: [item, entity]}
