import csv
from html.parser import HTMLParser

from matplotlib.figure import Figure

from protonverify.io.results import new_result
from protonverify.reports.html import Report, Table, Verdict
from protonverify.workflows.report import save_report

HOSTILE = ["<script>alert(1)</script>", '=HYPERLINK("x")', "+1", "-CTV", " @SUM(A1)", 'Rücken "mark", 2']


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def test_names_stay_text_in_the_page_and_in_its_tables(tmp_path):
    Figure((1, 1)).savefig(tmp_path / "figure.png")
    table = Table("Structure doses", ["Name", "Change", "Met"], [[name, -1.5, False] for name in HOSTILE])
    with new_result(tmp_path / "out", False, "test", None, {}) as result:
        result.record["engine"] = {"overrides": {HOSTILE[0]: 1}}
        figures = {f'">{HOSTILE[0]}': tmp_path / "figure.png"}
        verdict = Verdict(False, HOSTILE[0])
        save_report(result, Report("Title", {"Patient": HOSTILE[0]}, verdict, HOSTILE, figures, [table]))

    page = Page(tmp_path / "out/report.html")
    assert "script" not in page.tags
    assert set(HOSTILE) <= set(page.texts)
    assert [link[:22] for link in page.links] == ["data:image/png;base64,"]
    assert page.texts.index("Patient") < page.texts.index("review") < page.texts.index("Pictures")
    with (tmp_path / "out/tables/structure_doses.csv").open(encoding="utf-8-sig", newline="") as file:
        _, *rows = csv.reader(file)
    assert [row[0] for row in rows] == [HOSTILE[0], *(f"'{name}" for name in HOSTILE[1:5]), HOSTILE[5]]
    assert rows[0][1:] == ["-1.5", "review"]
