# MovieLens-100K's own files and its first fold (Harper and Konstan). For research; no redistribution.
#   u1.base, u1.test, u.item: https://grouplens.org/datasets/movielens/100k/
# Pass their directory as data.root=DIRECTORY.
data:
  interactions: {path: u1.base, columns: [user, item, rating, time]}
  items:
    path: u.item
    encoding: latin-1
    columns: [item, title, released, on_video, url, unknown, action, adventure, animation, children, comedy, crime,
              documentary, drama, fantasy, film_noir, horror, musical, mystery, romance, sci_fi, thriller, war, western]
  split: {kind: given, test: u1.test}
