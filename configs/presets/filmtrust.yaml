# FilmTrust (Guo, Zhang and Yorke-Smith, 2013). No license is stated.
#   ratings.txt, trust.txt: dataset/FilmTrust/ of https://github.com/Coder-Yu/QRec
# Put them in one directory, and pass it as data.root=DIRECTORY.
data:
  interactions: {path: ratings.txt, columns: [user, item, rating]}
  follows: {path: trust.txt, columns: [follower, followee, trust]}
