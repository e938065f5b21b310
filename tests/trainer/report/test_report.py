"""`report.html` and the console text."""

import base64
import shutil
import subprocess
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from configs.errors import UserError
from tests.support.helpers import run_training, write_config
from trainer.report.example_recommendations import format_explanations
from trainer.report.html import render_page
from trainer.report.sections import Plot, Section
from trainer.report.text import format_table


class Page(HTMLParser):
    """The tag names, resource URLs and text nodes of an HTML file."""

    def __init__(self, path):
        super().__init__()
        self.tags = set()
        self.urls = []
        self.texts = []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def test_page_is_self_contained_and_shows_the_metrics(tiny_config, tmp_path):
    _, metrics = run_training(tiny_config, tmp_path, "model.name=gorec", "train.epochs=3")
    page = Page(tmp_path / "report.html")
    values = [
        metrics["test"]["ndcg@20"],
        metrics["popularity"]["test"]["ndcg@20"],
        metrics["findings"]["leader_influence"][0]["followed"],
    ]
    assert {"Data", "Training", "Example recommendations", *(f"{value:.4f}" for value in values)} <= set(page.texts)
    assert len(page.urls) == 6
    for url in page.urls:
        image = ElementTree.fromstring(base64.b64decode(url.removeprefix("data:image/svg+xml;base64,")))
        assert image.tag.endswith("svg")

    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(UserError, match="would overwrite"):
        run_training(tiny_config, tmp_path)


def test_analyses_without_results_have_no_section(tiny_config, tmp_path, caplog):
    run_training(tiny_config, tmp_path, "model.name=popularity", "evaluation.graph_noise=true")
    texts = Page(tmp_path / "report.html").texts
    assert "Recall by item popularity" in texts
    assert {"Noise in the knowledge graph", "Training"}.isdisjoint(texts)
    assert "Skipping evaluation.graph_noise" in caplog.text


def test_input_text_is_escaped(tmp_path):
    user = "<script>alert(1)</script>"
    title = "<img src=x> {{ 7 * 7 }} $x^$"
    files = {
        "a.csv": f"user,item,<iframe>\n{user},tea,\nb,jam,\n",
        "i.csv": f"item,title\njam,{title}\n",
        "f.csv": f"follower,followee\nb,{user}\n",
    }
    config = write_config(tmp_path, files, interactions="a.csv", items="i.csv", follows="f.csv")
    run_training(config, tmp_path / "job", "model.name=sf", "export.name_people=true")
    page = Page(tmp_path / "job/report.html")
    assert {user, title} <= set(page.texts)
    assert not page.tags & {"script", "iframe"}
    assert "x" not in page.urls


@pytest.mark.parametrize(
    ("kind", "subject", "expected"),
    [
        ("history", "50", "interacted with Star Wars"),
        ("history", "99", "interacted with 99"),
        ("friend", "50", "friend 50"),
        (
            "path",
            "50 -[class:token_seq]-> class:token_seq=Action <-[class:token_seq]- 7",
            "class: Action (like Star Wars)",
        ),
        ("path", "50 -[year]-> year=7 <-[year]- 7", "year: 7 (like Star Wars)"),
        (
            "path",
            "50 -[film.film.directed_by]-> Lucas <-[http://example.org/ns#writer]- 7",
            "writer: Lucas (Star Wars, directed by)",
        ),
        (
            "path",
            "9 -[inverse of has_sequel]-> 50 <-[inverse of has_sequel]- 7",
            "inverse of has sequel: Star Wars (like 9)",
        ),
    ],
)
def test_explanations_use_titles_and_readable_relations(kind, subject, expected):
    assert format_explanations([kind, ""], [subject, ""], {"50": "Star Wars", "7": "Alien"}) == expected


def test_example_paths_show_no_item_id_that_has_a_title(tmp_path):
    files = {
        "a.csv": "user,item\na,101\nb,102\n",
        "i.csv": "item,title,class:token_seq\n101,Up,Animation\n102,Cars,Animation\n",
    }
    items = {"path": "i.csv", "attributes": ["class:token_seq"]}
    config = write_config(tmp_path, files, interactions="a.csv", items=items)
    run_training(config, tmp_path / "job", "model.name=cke", "train.epochs=1", "train.refit=false")
    assert any("class: Animation (like Up)" in text for text in Page(tmp_path / "job/report.html").texts)


def test_console_table_aligns_text_left_and_numbers_right():
    table = [{"model": "a", "users": 1200, "ndcg": None}, {"model": "baseline", "users": 7, "ndcg": 0.5}]
    assert format_table(table).splitlines() == [
        "model     users    ndcg",
        "a         1,200",
        "baseline      7  0.5000",
    ]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_browser_shows_input_text_and_executes_none_of_it(tmp_path):
    text = "</td><script>document.title = 'ran'</script><img src=x onerror=\"document.title = 'ran'\">"
    section = Section(text, [text], {"rows": [{text: text}]}, [Plot(text, text, [text], {text: [1.0]}, "bars")])
    (tmp_path / "page.html").write_text(render_page("A report", [section]))
    flags = ["--headless", "--no-sandbox", "--disable-background-networking", f"--user-data-dir={tmp_path}/profile"]
    browser = subprocess.run(
        ["chromium", *flags, "--dump-dom", tmp_path / "page.html"], capture_output=True, check=True, timeout=120
    )
    (tmp_path / "dom.html").write_bytes(browser.stdout)
    page = Page(tmp_path / "dom.html")
    assert ("A report" in page.texts, "ran" in page.texts, page.texts.count(text)) == (True, False, 4)
    assert ("script" in page.tags, len(page.urls)) == (False, 1)
