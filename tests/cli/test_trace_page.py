import shutil

import pytest

from specjax.cli.main import main
from tests.support.checkpoints import EOS, write_reciter

pytestmark = pytest.mark.usefixtures("command_line", "few_programs")
ANSWER = '<img src=x/>&é"{'  # a reciter's bytes must all differ
PROMPT = "<script>document.title='run'</script>{{7*7}} ?!<im?!"


@pytest.fixture
def page(tmp_path):
    model = write_reciter(tmp_path / "<b>model", [*f"!{ANSWER}".encode(), EOS])
    flags = ["--raw", "--drafter", "ngram", "--num-speculative-tokens", "4", "--max-num-seqs", "1"]
    path = tmp_path / "new/trace.html"
    assert main(["generate", PROMPT, "--model", str(model), "--trace", str(path), *flags]) == 0
    return path


def test_the_page_has_no_markup_but_its_own(page):
    text = page.read_text("utf-8")
    assert "&lt;script&gt;" in text
    assert not any(markup in text for markup in ("<script", "<img", "<b>", "http:", "https:"))


@pytest.mark.browser
def test_a_browser_shows_the_answer_and_each_rounds_tree(page):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        no_network = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-quic"]
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=no_network
        )
        tab, loaded = browser.new_page(offline=True), []
        tab.on("request", lambda request: loaded.append(request.url))
        tab.goto(page.as_uri())
        assert tab.title() == "Trace of <b>model"
        assert PROMPT in tab.inner_text("#prompt")
        assert tab.inner_text("#answer").startswith(ANSWER)
        assert tab.locator("script, img, b").count() == 0

        def shown():
            """The heading that is on top in the right half of the window."""
            find = "document.elementFromPoint(1000, 600).closest('section').firstElementChild"
            return tab.evaluate(f"{find}.innerText")

        assert shown().startswith("Round 1 of")
        assert shown().endswith("3 of 4 drafts accepted")
        rows = tab.locator("#round-1 tr:has(td)").all()
        found = [(row.get_attribute("class"), row.locator("bdi").inner_text()) for row in rows]
        kept = [("kept", f'"{character}"') for character in "<im"]
        assert found == [("root", '"!"'), *kept, ("rejected", '"?"'), ("own", '"g"')]
        tab.locator("#answer a").nth(2).click()
        assert shown().startswith("Round 3 of")
        tab.locator("#round-3").get_by_text("Previous").click()
        assert shown().startswith("Round 2 of")
        assert loaded == [page.as_uri()]


def test_only_a_trace_is_replaced(tiny, tmp_path, capsys, no_compilation):
    (tmp_path / "index.html").write_text("Mine")
    for name, message in (("index.html", "is not a trace"), ("notes.txt", "ends in .html")):
        assert main(["generate", "Hi", "--model", str(tiny), "--trace", str(tmp_path / name)]) != 0
        assert message in capsys.readouterr().err
    assert (tmp_path / "index.html").read_text() == "Mine"
