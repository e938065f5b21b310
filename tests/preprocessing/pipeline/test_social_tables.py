"""Tags, review words, leaders and opinion triples."""

import numpy as np
import pytest

from configs.errors import UserError
from preprocessing.columns import DataSplit
from preprocessing.dataset.documents import Documents
from preprocessing.features.opinions import OPINION_KINDS, build_opinion_triples, compute_rating_levels, select_leaders
from preprocessing.pipeline import partitioning
from tests.support.helpers import build_dataset, build_dataset_from_files, read_pairs


def read_id_tuples(dataset, table, last_split, *fields):
    data = dataset.load_training_data(last_split)
    edges = data.read_reviews() if table == "reviews" else data.read_edges(table)
    columns = [np.array([*dataset.read_ids(field), ""])[edges[field]].tolist() for field in fields]
    return list(zip(*columns, strict=True))


def test_tags_and_reviews_of_held_out_pairs_are_held_out(tmp_path):
    files = {
        "train.csv": "user,item,text\na,tea,strong and dark\nb,jam,\n",
        "test.csv": "user,item,text\na,jam,secret\na,tea,a later review\n",
        "tags.csv": "user,item,tag\na,tea,Hot\na,tea,hot\na,jam,leak\nb,tea,untried\n,jam,sweet\nc,jam,red\na,oil,x\n",
    }
    split = {"test": "test.csv", "validation_share": 0}
    dataset = build_dataset_from_files(tmp_path, files, interactions="train.csv", tags="tags.csv", split=split)
    visible = {("a", "tea", "hot"), ("b", "tea", "untried"), ("", "jam", "sweet"), ("c", "jam", "red")}
    assert set(read_id_tuples(dataset, "tags", DataSplit.VALIDATION, "user", "item", "tag")) == visible
    assert set(read_id_tuples(dataset, "tags", DataSplit.TEST, "user", "item", "tag")) == visible | {
        ("a", "jam", "leak")
    }
    assert dataset.manifest.tables["tags"].dropped == {"item not in interactions": 1, "repeated": 1}

    def read_words(last_split):
        indices = Documents.unpack(dataset.load_training_data(last_split).read_reviews()["words"]).words
        return " ".join(sorted(np.array(dataset.read_ids("word"))[indices]))

    assert read_words(DataSplit.VALIDATION) == "and dark strong"
    assert read_words(DataSplit.UNMEASURED) == "a and dark later review secret strong"


@pytest.mark.parametrize("split", ["data.split.kind=random", "data.split.kind=time", "data.repeats=true"])
def test_no_bucket_leaks_a_held_out_pair(tiny_config, tmp_path, monkeypatch, split):
    monkeypatch.setattr(partitioning, "BUCKET_ROWS", 500)
    tags = "data.tags={path: purchases.csv, tag: rating, time: false}"
    dataset = build_dataset(tiny_config, split, tags)
    assert sum(name.startswith("interactions/train") for name in dataset.manifest.files) > 5
    train = read_pairs(dataset, DataSplit.TRAIN)
    held_out = read_pairs(dataset, DataSplit.VALIDATION) | read_pairs(dataset, DataSplit.TEST)
    assert set(read_id_tuples(dataset, "tags", DataSplit.TRAIN, "user", "item")) == train - held_out
    assert set(read_id_tuples(dataset, "reviews", DataSplit.TRAIN, "user", "item")) == train


def build_timed_dataset(tmp_path, links, **data):
    rows = "".join(f"u{day % 3},i{day},2024-01-{day:02}\n" for day in range(1, 21))
    files = {
        "a.csv": "user,item,time\n" + rows,
        "f.csv": links,
        "t.csv": "item,tag,time\ni1,old,2024-01-02\ni1,new,2024-01-25\n",
    }
    return build_dataset_from_files(
        tmp_path, files, interactions="a.csv", **{"follows": "f.csv", "tags": "t.csv"} | data
    )


def test_later_follows_and_tags_do_not_leak(tmp_path):
    dataset = build_timed_dataset(
        tmp_path, "follower,followee,time\nu0,u1,2024-01-01\nu0,u2,2024-02-01\nu1,u2,2024-02-01\n"
    )
    leaders = [select_leaders(dataset.load_training_data(split), 1) for split in (DataSplit.VALIDATION, DataSplit.TEST)]
    assert np.array(dataset.read_ids("user"))[leaders].tolist() == [["u1"], ["u2"]]
    assert read_id_tuples(dataset, "tags", DataSplit.VALIDATION, "tag") == [("old",)]


def test_time_split_rejects_an_unmapped_date_column_of_follows(tmp_path):
    follows = "follower,followee,since\nu0,u1,2024-03-01\n"
    with pytest.raises(UserError, match=r"data\.follows\.time: since"):
        build_timed_dataset(tmp_path, follows)
    dataset = build_timed_dataset(tmp_path, follows, follows={"path": "f.csv", "time": False})
    assert dataset.load_training_data(DataSplit.TRAIN).follows.nnz == 1


def test_spreadsheet_day_numbers_are_not_compared_with_dates(tmp_path):
    with pytest.raises(UserError, match="one has dates and the other plain numbers"):
        build_timed_dataset(tmp_path, "follower,followee,time\nu0,u1,45473.5\n")


def test_default_leaders_are_the_most_followed_tenth(tiny):
    data = tiny.load_training_data(DataSplit.TRAIN)
    leaders = select_leaders(data, None)
    followers = data.follows.sum(0)
    assert len(leaders) == 9
    assert followers[leaders].min() >= np.delete(followers, leaders).max()


def test_opinion_triples_use_the_leaders_table(tmp_path):
    files = {
        "a.csv": "user,item,rating,text\nk,tea,5,the bold bold\nk,jam,,the Bold one\nm,jam,5,odd\nfan,tea,1,odd\n",
        "f.csv": "follower,followee\nk,fan\n",
        "t.csv": "user,item,tag\nk,tea,bold\nm,tea,bold\nm,jam,rare\nfan,jam,rare\n",
        "l.csv": "user\nm\nk\nnobody\n",
    }
    tables = {"interactions": "a.csv", "follows": "f.csv", "tags": "t.csv", "leaders": "l.csv"}
    dataset = build_dataset_from_files(tmp_path, files, **tables, split={"validation_share": 0, "test_share": 0})
    data = dataset.load_training_data(DataSplit.TRAIN)
    users, items = dataset.read_ids("user"), dataset.read_ids("item")
    leaders = select_leaders(data, 1)
    triples = build_opinion_triples(data, leaders, min_uses=2)
    rows = zip(*(triples[key] for key in ("leader", "opinion", "kind", "item")), strict=True)
    assert sorted((opinion, OPINION_KINDS[kind], users[leaders[k]], items[i]) for k, opinion, kind, i in rows) == [
        (0, "interaction", "k", "jam"),
        (1, "rating", "k", "tea"),
        (1, "rating", "m", "jam"),
        (2, "tag", "k", "tea"),
        (2, "tag", "m", "tea"),
        (3, "word", "k", "jam"),
        (3, "word", "k", "tea"),
    ]
    assert dataset.manifest.tables["leaders"].dropped == {"user not in interactions": 1}


def test_continuous_ratings_are_quantized_to_ten_levels():
    ratings = np.sort(np.random.default_rng(0).random(1000))
    levels = compute_rating_levels(ratings)
    assert np.unique(levels, return_counts=True)[1] == pytest.approx([100] * 10, abs=1)
    assert (levels <= ratings).all()
