# Amazon reviews, 2014 release (McAuley et al., 2015; He and McAuley, 2016).
#   reviews_Musical_Instruments_5.json.gz or another category: https://snap.stanford.edu/data/amazon/productGraph/
# Pass its directory as data.root=DIRECTORY. For the 2018 release, also set data.interactions.votes=vote and the path.
data:
  interactions:
    path: "reviews_*.json*"
    user: reviewerID
    item: asin
    rating: overall
    text: reviewText
    votes: helpful
    time: unixReviewTime
model: {name: hft}
