from html.parser import HTMLParser

import pytest

from tff_clientdp.errors import InputError


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_page_is_self_contained_and_holds_the_whole_statement(comparison, tmp_path):
    path = comparison.save_report(tmp_path / "new" / "report.html")
    page = Page(path.read_text(encoding="utf-8"))
    assert [link[:22] for link in page.links] == ["data:image/png;base64,"] * 2
    assert not page.tags & {"script", "link"}
    for point in comparison.statement.split("\n- ")[1:]:
        assert " ".join(point.split("\n\n")[0].split()) in page.text


def test_users_text_stays_text(run, results):
    label, data, fact, name, message = (f"<em>{{{{ 1 }}}} & $x^$ {i}</em>" for i in range(5))
    record = run(label, summary={"data": data, "public_facts": [fact]})
    sweep = results(record, kind="sweep", failures={name: message})
    page, fragment = Page(sweep.to_html()), Page(sweep._repr_html_())
    assert "em" not in page.tags | fragment.tags
    assert all(text in page.text for text in (label, data, fact, name, message))
    assert all(text in fragment.text for text in (label, name, message))


def test_notebook_styles_are_scoped(run, results):
    style = results(run())._repr_html_().partition("<style>")[2].partition("</style>")[0]
    selectors = [s for rule in style.strip().splitlines() for s in rule.split("{")[0].split(",")]
    assert {selector.split()[0] for selector in selectors} == {".tff-clientdp"}


@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
@pytest.mark.parametrize("done", [0, 1])
def test_a_run_that_has_barely_started_is_marked(run, results, done):
    assert f"{done} of 20 (unfinished)" in results(run(done=done)).to_html()


def test_a_report_cannot_replace_a_folder(run, results, tmp_path):
    with pytest.raises(InputError, match="is a folder"):
        results(run()).save_report(tmp_path)
