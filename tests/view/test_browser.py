"""The application as people use it, in one Chromium: the pages of `jori view`, and then the review page."""

from contextlib import ExitStack
from urllib.parse import urlencode

import pytest

import jori
from jori.tasks.recipes.benchmark.reviews import Review, read_reviews, save_review, standing
from jori.view import search
from jori.view.server import viewing
from tests.plugin_runs import rows
from tests.viewing import MARKUP, REPEATED

expect = pytest.importorskip("playwright.sync_api").expect


@pytest.fixture(scope="module")
def tab(chromium):
    context = chromium.new_context(permissions=["clipboard-read", "clipboard-write"])
    yield context.new_page()
    context.close()


@pytest.fixture
def look(tab, outputs):
    """Opens a page of an output. No page may raise, break its policy or ask another server."""
    faults, roots = [], []
    listeners = {
        "pageerror": lambda error: faults.append(error),
        "console": lambda message: faults.append(message.text),
        "request": lambda request: request.url.startswith((*roots, "data:")) or faults.append(request.url),
    }

    def open_page(name, path="", **query):
        root, _, token = running.enter_context(viewing(str(outputs / name))).partition("?")
        roots.append(root)
        tab.goto(f"{root}{path}?{urlencode(query)}&{token}")
        return tab

    tab.set_viewport_size({"width": 1280, "height": 720})
    with ExitStack() as running:
        for event, listener in listeners.items():
            tab.on(event, listener)
            running.callback(tab.remove_listener, event, listener)
        yield open_page
        tab.goto("about:blank")
    assert faults == []


def ids(page, within=""):
    return page.locator(f"{within} .cards .id").all_inner_texts()


def test_search_filter_and_pages_by_keyboard_each_with_its_address(look):
    page = look("posts", "records")
    first = ids(page)
    with page.expect_navigation():
        page.keyboard.press("n")
    assert "page=2" in page.url and ids(page)[0] == "post-25" and len(first) == 25
    page.click(".facet a:has-text('b.jsonl')")
    page.click(".facet a:has-text('too_few_words')")
    page.select_option("[name=signal]", "words")
    page.fill("[name=high]", "100")
    page.keyboard.press("Enter")
    expect(page.locator(".cards .id")).to_have_text(["short"])
    page.reload()
    assert page.locator(".chip.on").count() == 3
    for key in ("j", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("h1")).to_have_text("short")
    for phrase, selector, found in (("구독과", ".snippet mark", "구독과"), ("post-7", "h1", "post-7")):
        page.wait_for_load_state()
        page.keyboard.press("/")
        page.keyboard.type(phrase)
        with page.expect_navigation():
            page.keyboard.press("Enter")
        expect(page.locator(selector).first).to_have_text(found)


def test_a_long_search_finishes_by_itself(look, monkeypatch):
    monkeypatch.setattr(search, "FILES_AT_ONCE", 1)
    monkeypatch.setattr(search, "_SECONDS_PER_REQUEST", 0)
    expect(look("posts", "records", q="post-").locator("h1")).to_have_text("56 rows")


def test_a_rejected_document_is_whole_with_its_cause_marked(look):
    page = look("posts", "record", id="repeats")
    assert page.inner_text("article .text").endswith("맨 끝의 줄입니다.")
    assert page.locator(".text mark").all_inner_texts() == [REPEATED] * 8
    page.click("#signals a:text-is('short_lines')")
    expect(page.locator(".text mark").last).to_have_text("맨 끝의 줄입니다.")


def test_a_duplicate_stands_beside_its_original(look, outputs):
    [id] = [row["id"] for row in rows(jori.open(outputs / "posts"), "rejected") if row["duplicate_of"]]
    page = look("posts", "record", id=id)
    left, right = (side.bounding_box() for side in page.locator(".pair article").all())
    assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"]
    assert page.locator(".pair mark").all_inner_texts() == ["덧붙인 말"]


def test_a_picture_opens_at_full_size(look):
    page = look("posts", "record", id="post-5")
    page.click("figure a")
    expect(page.locator("img")).to_have_js_property("naturalWidth", 1600)


def test_points_boxes_and_replies(look, outputs):
    page = look("gui", "record", id="s1")
    expect(page.locator("figure img")).to_have_js_property("naturalWidth", 96)
    image = page.locator("figure img").bounding_box()
    for kind, place in {"target": (0.5, 0.5), "first_point": (0.1, 0.9)}.items():
        dot = page.locator(f"g.{kind} circle").bounding_box()
        x, y = dot["x"] + dot["width"] / 2 - image["x"], dot["y"] + dot["height"] / 2 - image["y"]
        assert (x / image["width"], y / image["height"]) == pytest.approx(place, abs=0.03)
    [photo, *_] = rows(jori.open(outputs / "reasoning"), "signals")
    assert (
        look("reasoning", "record", id=photo["id"]).locator("article g.object rect").count()
        == len(photo["objects"])
        > 0
    )
    [chunk, *_] = rows(jori.open(outputs / "pdf"))
    replies = look("pdf", "record", id=chunk["id"]).inner_text("#replies")
    assert chunk["question"] in replies and chunk["check"] in replies


def test_a_threshold_is_dragged(look, outputs):
    page = look("posts", "thresholds")
    slider = page.locator("[id='quality.min_words'] [type=range]")
    slider.scroll_into_view_if_needed()
    box = slider.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.7 * box["width"], box["y"], steps=3)
    page.mouse.up()
    dragged = int(slider.input_value())
    page.keyboard.press("ArrowRight")
    words = int(page.input_value("[name='quality.min_words']"))
    assert words > dragged > 250
    tuning = jori.open(outputs / "posts").tune({"quality.min_words": words})
    expect(page.locator("#command")).to_have_text(tuning.command)
    expect(page.locator("#exact")).to_contain_text(
        f"{tuning.kept} {tuning.kept - tuning.kept_now} from", timeout=60_000
    )
    assert page.url.endswith(f"thresholds?quality.min_words={words}")
    page.click("text=Copy")
    expect(page.locator("[data-copy]")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == tuning.command
    page.click("#lost h3 a")
    expect(page.locator("h1")).to_have_text(f"{tuning.kept_now - tuning.kept} rows")


def test_two_versions_side_by_side(look, outputs):
    signals = rows(jori.open(outputs / "posts"), "signals")
    went = [row["id"] for row in signals if row["reason"] == "too_few_words" and row["words"] >= 50]
    page = look("posts", "versions")
    page.click("text=Compare >> nth=-1")
    expect(page.locator("h1")).to_have_text(f"0 rows came, {len(went)} went")
    assert page.locator("#settings td").all_inner_texts() == ["quality.min_words", "50", "250"]
    assert page.inner_text("#went .tag") == "quality · too_few_words"
    page.click("#went h2 a")
    expect(page.locator(".cards .id")).to_have_text(went)


def test_users_text_stays_text_and_every_page_fits_a_narrow_window(look):
    page = look("posts", "record", id=MARKUP)
    assert page.inner_text("h1") == MARKUP and page.inner_text("article .text").endswith(MARKUP)
    assert page.inner_text("#fields").count(MARKUP) == 2
    page.set_viewport_size({"width": 400, "height": 800})
    root = page.url.partition("record")[0]
    for path in (
        "",
        "record?id=post-5",
        "thresholds?quality.min_words=999",
        "versions",
        "compare",
        "records?q=<script>",
    ):
        page.goto(root + path)
        assert page.evaluate("[document.documentElement.scrollWidth, window.ran]") == [400, None], path
    assert ids(page) == [MARKUP] and page.inner_text(".snippet mark") == "<script>"


@pytest.fixture
def output(tmp_path):
    return str(tmp_path)


@pytest.fixture
def keys(output, write_benchmark):
    return write_benchmark(output, [{}, {"document": "b", "evidence_pages": [6, 2]}, {}, {}])


@pytest.fixture(scope="module")
def profiles(chromium):
    """A page in each of two browser profiles. They are shared, since starting one costs more than most tests."""
    contexts = [chromium.new_context() for _ in range(2)]
    for context in contexts:
        context.add_init_script("window.late = 0; { const now = Date.now; performance.now = () => now() + late; }")
    yield [context.new_page() for context in contexts]
    for context in contexts:
        context.close()


@pytest.fixture
def visit(profiles):
    """Opens the page in a browser profile of its own, and gives the name if there is one to give."""
    errors, used = [], []

    def note(error):
        errors.append(error)

    def open_page(server, name=None, viewport=None):
        used.append(page := profiles[len(used)])
        page.on("pageerror", note)
        page.set_viewport_size(viewport or {"width": 1280, "height": 720})
        page.goto(server.address)
        settle(page)
        if name:
            page.keyboard.type(name)
            press(page, "Enter")
        return page

    yield open_page
    for page in used:
        page.remove_listener("pageerror", note)
        page.unroute_all()
        page.evaluate("localStorage.clear(); sessionStorage.clear()")  # a later server may get the same port
        for other in page.context.pages[1:]:
            other.close()
    assert errors == []


def settle(page):
    """Waits for the page, and lets the time pass that reading an item takes."""
    page.wait_for_function("() => document.body.ariaBusy === 'false' && (window.late += 1000)", polling=5)


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)
        settle(page)


def reload(page):
    page.reload()
    settle(page)


def question(page):
    return page.inner_text("#question")


def expect_page(page, number, height=150):
    expect(page.locator("#sheet img")).to_have_js_property("naturalWidth", 100 + number)
    expect(page.locator("#sheet img")).to_have_js_property("naturalHeight", height)


def test_two_reviewers_by_keyboard(output, keys, start_review, visit):
    server = start_review(output)
    kim = visit(server, "Kim")
    assert [kim.inner_text(part) for part in ("#question", "#answer", "#type")] == ["질문 1", "답 1", "comparison"]
    press(kim, "n")
    kim.keyboard.type("a rare word")
    press(kim, "Enter", "a", "r", "a", "a")
    assert kim.is_visible("#finished") and kim.inner_text("#progress") == "4 of 4 reviewed"

    lee = visit(server, "이수")
    assert lee.inner_text("#progress") == "0 of 3 reviewed · 1 decided by others"
    assert lee.inner_text("#verdict") == "No verdict yet" and lee.input_value("#note") == ""
    press(lee, "a")
    assert question(lee) == "질문 3"
    press(lee, "r")
    assert not lee.is_visible("#finished")
    reviews = read_reviews(output)
    assert reviews[keys[0]] == [Review("kim", True, "a rare word"), Review("이수", True, "")]
    assert [standing(reviews[key]) for key in keys] == ["accepted", "rejected", "rejected", "pending"]


def test_a_reload_remembers_the_name_and_resumes_at_the_first_open_item(output, keys, start_review, visit):
    server = start_review(output)
    page = visit(server, "kim")
    press(page, "a", "ArrowRight", "a")
    assert question(page) == "질문 4"
    reload(page)
    assert question(page) == "질문 2" and page.inner_text("#progress") == "2 of 4 reviewed"
    press(page, "ArrowLeft", "ArrowLeft")
    assert page.inner_text("#verdict") == "You accepted"
    press(page, "o", "o")
    assert question(page) == "질문 4"

    tab = page.context.new_page()
    tab.goto(server.address)
    expect(tab.locator("#reviewer")).to_have_text("kim")
    settle(tab)
    tab.click("#reviewer")
    tab.keyboard.type("lee")
    press(tab, "Enter")
    reload(page)
    assert [question(tab), question(page)] == ["질문 1", "질문 2"]


def test_one_person_twice_does_not_count(output, keys, start_review, visit):
    server = start_review(output)
    first, second = visit(server, "Kim"), visit(server, " KIM. ")
    press(first, "a")
    press(second, "a")
    assert read_reviews(output) == {keys[0]: [Review("kim", True, "")]}


def test_a_stale_tab_overwrites_nothing(output, keys, start_review, visit):
    server = start_review(output, "kim")
    first, stale = visit(server), visit(server)
    press(first, "n", "x", "Enter", "r")
    press(stale, "a")
    assert read_reviews(output) == {keys[0]: [Review("kim", False, "x")]}
    assert "You rejected it in another tab" in stale.inner_text("#failure")
    assert (question(stale), stale.inner_text("#verdict")) == ("질문 1", "You rejected")
    press(stale, "a")
    assert read_reviews(output) == {keys[0]: [Review("kim", True, "x")]}


def test_a_note_is_kept_without_enter(output, keys, start_review, visit):
    page = visit(start_review(output, "kim"))
    press(page, "a", "n", "y")
    reload(page)
    assert page.input_value("#note") == "y"
    press(page, "ArrowLeft", "n", "x")
    page.click("[data-action=next]")
    settle(page)
    assert question(page) == "질문 2" and read_reviews(output) == {keys[0]: [Review("kim", True, "x")]}


def test_a_pressed_twice_accepts_one_item(output, keys, start_review, visit):
    page = visit(start_review(output, "kim"))
    page.evaluate("performance.now = () => late")
    page.keyboard.press("a")
    page.wait_for_selector("body[aria-busy=false] #position:text('Item 2')")
    press(page, "a")
    assert list(read_reviews(output)) == keys[:1] and question(page) == "질문 2"
    press(page, "a")
    assert list(read_reviews(output)) == keys[:2]


def test_nothing_is_shown_when_others_have_decided_everything(output, keys, start_review, visit):
    for key in keys:
        save_review(output, key, Review("lee", False, ""))
    page = visit(start_review(output, "kim"))
    press(page, "a")
    assert page.is_visible("#finished") and not page.is_visible("#desk") and not page.is_visible("#failure")


def test_undo_withdraw_and_a_later_note(output, keys, start_review, visit):
    page = visit(start_review(output, "kim"))
    press(page, "a", "a", "u")
    assert question(page) == "질문 2" and list(read_reviews(output)) == keys[:1]
    press(page, "ArrowLeft", "n", "x")
    assert page.inner_text("#verdict") == "You accepted · note not saved"
    press(page, "Escape")
    assert read_reviews(output) == {keys[0]: [Review("kim", True, "x")]}
    press(page, "w")
    assert read_reviews(output) == {}
    press(page, "r", "u", "u", "u")
    assert read_reviews(output) == {keys[0]: [Review("kim", True, "")]} and page.input_value("#note") == ""


def test_a_failed_save_is_shown_and_the_item_stays(tmp_path, output, keys, start_review, visit):
    server = start_review(output, "kim")
    page = visit(server)
    (tmp_path / "reviews").write_text("in the way of the folder")
    press(page, "n", "x", "Enter", "a")
    assert "was not saved" in page.inner_text("#failure") and f"{output}/reviews" in page.inner_text("#failure")
    assert question(page) == "질문 1" and page.inner_text("#progress") == "0 of 4 reviewed"

    (tmp_path / "reviews").unlink()
    press(page, "a")
    assert read_reviews(output) == {keys[0]: [Review("kim", True, "x")]} and not page.is_visible("#failure")
    server.stop()
    press(page, "r")
    assert "does not answer" in page.inner_text("#failure") and question(page) == "질문 2"


def test_keys_do_nothing_until_the_verdict_is_saved(output, keys, start_review, visit):
    page = visit(start_review(output, "kim"))
    held = []
    page.route("**/api/reviews/*", lambda route: held.append(route))
    page.reload()  # a page that is open already may send a request before the route takes effect
    settle(page)
    for key in ("a", "r", "ArrowRight"):
        page.keyboard.press(key)
    while not held:
        assert page.inner_text("#status") == "Saving…"
    assert question(page) == "질문 1"
    held[0].continue_()
    settle(page)
    assert len(held) == 1 and question(page) == "질문 2"


def test_only_a_deliberate_press_gives_a_verdict(output, keys, start_review, visit):
    page = visit(start_review(output, "kim"))
    press(page, "Control+a", "Meta+a", "Alt+a", "g", "a", "Escape")
    assert read_reviews(output) == {}
    for _ in range(3):  # all but the first are repeats
        page.keyboard.down("a")
        settle(page)
    page.keyboard.up("a")
    assert list(read_reviews(output)) == keys[:1]
    for clicks in (1, 2):
        page.dispatch_event("#accept", "click", {"detail": clicks})
        settle(page)
    page.click("#accept", force=True)
    settle(page)
    press(page, "Space", "Enter")
    assert list(read_reviews(output)) == keys[:3]


def test_korean_input_mode(output, keys, start_review, visit):
    page = visit(start_review(output, "kim"))
    for key, code in [("ㅁ", "KeyA"), ("Process", "KeyR"), ("ㅜ", "KeyN")]:
        page.dispatch_event("#sheet", "keydown", {"key": key, "code": code})
        settle(page)
    assert [reviews[0].accepted for reviews in read_reviews(output).values()] == [True, False]
    page.dispatch_event("#note", "keydown", {"key": "Enter", "code": "Enter", "isComposing": True})
    expect(page.locator("#note")).to_be_focused()


def test_pages_open_at_the_evidence_and_all_can_be_reached(tmp_path, output, keys, start_review, visit):
    (tmp_path / "images/a-1.png").unlink()
    page = visit(start_review(output, "kim"))
    expect_page(page, 3)
    assert page.locator("#rail .evidence").all_inner_texts() == ["3", "5"] and page.is_visible("#is-evidence")
    for pressed, number in [("e", 5), ("e", 3), ("g 6 Enter ArrowDown", 6), ("g 9 Enter", 6), ("ArrowUp ArrowUp", 4)]:
        press(page, *pressed.split())
        expect_page(page, number)
    assert not page.is_visible("#is-evidence")
    page.click("#rail [value='1']")
    expect(page.locator("#sheet")).to_contain_text("a-1.png")

    press(page, "ArrowRight")
    expect_page(page, 2, height=200)
    fitted = page.locator("#sheet img").bounding_box()
    assert fitted["height"] <= page.locator("#sheet").bounding_box()["height"]
    press(page, "=", "=", "=", "=", "-", "Shift+ArrowDown")
    zoomed = page.locator("#sheet img").bounding_box()
    assert zoomed["width"] == pytest.approx(2 * fitted["width"], abs=1) and zoomed["y"] < fitted["y"]
    press(page, "0")
    assert page.locator("#sheet img").bounding_box() == fitted


def test_a_long_document_loads_lazily_and_the_next_item_ahead(output, write_benchmark, start_review, visit):
    write_benchmark(output, [{"evidence_pages": [70]}, {"document": "b", "evidence_pages": [20]}], range(1, 101))
    server = start_review(output)
    page = visit(server)
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    with page.expect_request("**/pages/*/20"), page.expect_request("**/pages/*/71"):
        press(page, "k", "Enter")
    assert sorted(url.rpartition("/")[2] for url in requests if "/pages/" in url) == ["20", "70", "71"]
    assert all(url.startswith(server.root) for url in requests)
    expect(page.locator("#rail .evidence")).to_be_in_viewport()


def test_markup_stays_text(output, write_benchmark, start_review, visit):
    [key] = write_benchmark(output, [{"question": MARKUP, "answer": MARKUP, "type": MARKUP, "document": MARKUP}])
    save_review(output, key, Review(MARKUP, True, MARKUP))
    page = visit(start_review(output, MARKUP))
    shown = page.locator("#question, #answer, #type, #document-name, #reviewer").all_text_contents()
    assert shown == [MARKUP] * 5 and page.input_value("#note") == MARKUP
    page.evaluate("document.body.append(Object.assign(document.createElement('script'), {text: 'window.ran = 1'}))")
    assert page.evaluate("window.ran") is None


def test_it_fits_a_narrow_window(output, keys, start_review, visit):
    page = visit(start_review(output, "kim"), viewport={"width": 400, "height": 800})
    expect_page(page, 3)
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
