from html.parser import HTMLParser
from pathlib import Path

from zerofit.autotuning.driver.record import Files
from zerofit.autotuning.driver.search import Search
from zerofit.autotuning.report.page import report

RECORD = Path(__file__).parent.parent / "driver/fixtures/format1.json"


def test_page_of_a_stored_search_names_the_winner_and_keeps_the_command_as_text():
    search, command = Search(Files(RECORD).unfinished("a digest").trials, {}, 760 * 2**20), "train.py <b>&amp;"
    parser, texts = HTMLParser(), []
    parser.handle_data = lambda text: texts.append((parser.lasttag, text))
    parser.feed(report(search, command))
    assert ("h1", "Stage 3, no shared memory, micro-batch 8 x 1") in texts and ("pre", command) in texts
