"""The report, driven in headless Chromium."""

import math
import shutil
import unicodedata

import pytest
from click.testing import CliRunner
from playwright.sync_api import expect, sync_playwright

import gearsweep
from gearsweep.cli.commands import commands
from gearsweep.commands.progress import Progress
from gearsweep.report import listing
from gearsweep.results import tables
from gearsweep_workers.contract.rows import (
    BackendRow,
    BlockedNode,
    CpuNode,
    KeptNode,
    Padding,
    Port,
)
from support.narrow_cases import BREAKING
from support.sweep_rows import AWKWARD_TEXT, backend, failure, gear, model, through, write_results
from support.zoos import make_zoo, write

OFFLINE = ["--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    if not (path := next(found, None)):
        pytest.skip("no Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@pytest.fixture
def report(browser, tmp_path):
    """Open a report, and check afterwards that it logged nothing and asked for nothing."""
    page, problems, url = browser.new_page(), [], (tmp_path / "new/report.html").as_uri()
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", problems.append)
    page.on("request", lambda request: request.url == url or problems.append(request.url))

    def opened(results, baseline=None):
        write_results(tmp_path / "new", results, settings={"note": AWKWARD_TEXT})
        arguments = ["report", str(tmp_path / "new")]
        if baseline is not None:
            write_results(tmp_path / "old", baseline)
            arguments += ["--baseline", str(tmp_path / "old")]
        assert CliRunner().invoke(commands, arguments).exit_code == 0
        page.goto(url)
        return page

    yield opened
    page.close()
    assert problems == []


def zoo(count=3):
    return [model(gear(1), gear(4), name=f"net{n}", source_bytes=10**n % 997) for n in range(count)]


def listed(page):
    return page.locator("tr.model .disclose").all_text_contents()


def test_models_can_be_searched_sorted_and_opened(report):
    broken = model(gear(1), gear(2, **failure(), max_error=math.inf), name="worst", source_bytes=50)
    page = report([*zoo(), broken])
    assert listed(page) == ["worst", "net0", "net1", "net2"]
    assert "3 ok · 1 failed" in page.text_content("#totals")

    page.get_by_role("button", name="Size").click()
    assert listed(page) == ["net2", "worst", "net1", "net0"]
    page.get_by_role("button", name="Size").click()
    assert listed(page) == ["net0", "net1", "worst", "net2"]

    page.get_by_role("searchbox").fill("BATCH rule")
    assert listed(page) == ["worst"]
    page.get_by_role("searchbox").fill("net1")
    assert page.locator("table.gears").count() == 0
    page.click("tr.model")
    assert page.locator("table.gears td.ports").all_text_contents()[2] == "x: float32[4,8]"


def test_the_charts_draw_each_model_and_lead_to_it(report):
    page = report(zoo())
    assert page.locator("figure").count() == 4
    assert page.locator("circle.mark").count() == page.locator("rect.mark").count() == 3
    assert "750 ms" in page.locator("figure").first.text_content()
    page.locator("circle.mark").last.click()
    assert listed(page) == ["net2"]
    assert page.is_visible("table.gears")


def test_a_failure_group_leads_to_its_models_and_its_command(report):
    failing = [model(**failure(f"Foo '{n}' is unknown"), name=f"bad{n}") for n in range(20)]
    page = report([*zoo(), *failing])
    page.click(".failure summary")
    assert page.text_content(".failure code") == "gearsweep convert m"
    page.get_by_role("button", name="List all 20").click()
    assert listed(page) == [f"bad{n}" for n in range(20)]


def test_a_failed_model_says_where_its_last_good_outputs_are(report):
    page = report([model(**failure(), last_good_path="models/m.onnx/last_good/1")])
    page.click("tr.model")
    assert page.text_content("dt:text('Last good outputs') + dd") == "models/m.onnx/last_good/1"


def test_regressions_come_first(report):
    added = [model(gear(1), name=f"added{n}") for n in range(12)]
    grown = model(gear(1, nodes=500), gear(4), name="net2")
    page = report([*added, *zoo(2), grown], baseline=zoo())
    assert page.locator("section").first.get_attribute("id") == "changes"
    assert "nodes 100 → 500" in page.locator("#changes tbody tr").first.text_content()
    assert listed(page)[0] == "net2"
    page.get_by_role("button", name="added 12").click()
    assert "net2" not in page.text_content("#changes tbody")


@pytest.mark.parametrize(("folder", "name"), [("new", "sweep"), ("old", "baseline")])
def test_an_incomplete_sweep_or_baseline_is_the_first_thing_said(report, tmp_path, folder, name):
    page = report(zoo(), baseline=zoo())
    assert "no regressions" in page.text_content("#header")
    assert page.get_by_role("alert").count() == 0

    write_results(tmp_path / folder, zoo(), pending=("unswept",))
    arguments = ["report", str(tmp_path / "new"), "--baseline", str(tmp_path / "old")]
    assert f"The {name} is incomplete" in CliRunner().invoke(commands, arguments).stderr
    page.reload()
    assert f"The {name} is incomplete" in page.text_content("#main > [role=alert]:has(+ #totals)")
    assert "no regressions" not in page.text_content("#header")


def test_names_and_messages_stay_text(report):
    ports = [Port(AWKWARD_TEXT, "float32", [1])]
    awkward = model(gear(1, inputs=ports, **failure(AWKWARD_TEXT)), name=AWKWARD_TEXT)
    page = report([awkward, model(gear(1), name="__proto__")], baseline=[])
    page.locator("tr.model").first.click()
    assert listed(page) == [AWKWARD_TEXT, "__proto__"]
    assert page.text_content("table.gears .error") == AWKWARD_TEXT
    assert page.locator("#bold").count() == 0


def test_a_large_zoo_is_drawn_a_page_at_a_time_but_searched_whole(report):
    page = report(zoo(700))
    assert len(listed(page)) == 100
    page.get_by_role("button", name="Show more (600 left)").click()
    assert len(listed(page)) == 600
    page.get_by_role("searchbox").fill("net699")
    assert listed(page) == ["net699"]


@pytest.mark.parametrize("results", [[], [model(**failure(), seconds=None, started=None)]])
def test_a_sweep_with_nothing_to_chart_still_shows(report, results):
    assert "No model was timed." in report(results).text_content("#charts")


def test_back_ends_have_their_totals_and_their_rows(report):
    wrong = {"error_kind": "mismatch", "error": AWKWARD_TEXT, "verification": "mismatch"}
    gears = through(backend(metrics={AWKWARD_TEXT: 3.0})), through(backend(**wrong))
    page = report([model(*gears)])
    assert "Back end npu21 passed · 1 failed" in page.text_content("#totals")
    page.click("tr.model")
    cells = page.locator("table.gears").nth(1).locator("td").all_text_contents()
    assert cells[:7] == ["0", "npu 1", "passed", "", "", "2 ms", f"{AWKWARD_TEXT} 3"]


def opened(page):
    return page.locator(".disclose[aria-expanded=true]").all_text_contents()


def focused(page):
    return page.evaluate("document.activeElement.textContent")


def mixed():
    doubtful = gear(2, verification="inconclusive", verification_reason="it is random")
    wrong = failure("verify: y differs", "mismatch") | {"verification": "mismatch"}
    return [
        *zoo(),
        model(gear(1), gear(2, **wrong), gear(4, **wrong), name="broken"),
        model(gear(1), doubtful, gear(4, verification="skipped"), name="doubtful"),
    ]


def test_the_address_holds_the_open_model_the_search_and_the_sort(report):
    page = report([*zoo(), model(gear(1), name="net a&b=#%.onnx")])
    page.get_by_role("searchbox").press_sequentially("net")
    page.get_by_role("button", name="Size").click()
    page.locator("tr.model").first.click()
    order = ["net a&b=#%.onnx", "net2", "net1", "net0"]
    page.reload()
    assert (listed(page), opened(page)) == (order, order[:1])
    assert page.get_by_role("searchbox").input_value() == "net"
    page.go_back()
    assert (listed(page), opened(page)) == (order, [])
    page.go_back()
    assert listed(page) != order
    page.go_back()
    assert page.get_by_role("searchbox").input_value() == ""


@pytest.mark.parametrize("is_new_tab", [True, False])
def test_a_link_shows_its_model_and_gives_it_the_keyboard(report, is_new_tab):
    page = report(zoo(300))
    page.goto(f"{page.url}#open=net250")
    if is_new_tab:
        page.reload()
    expect(page.locator(".disclose[aria-expanded=true]")).to_be_in_viewport()
    expect(page.locator("table.gears")).to_be_in_viewport()
    assert (opened(page), focused(page)) == (["net250"], "net250")


def test_tiles_and_filters_list_the_gears_that_did_not_pass(report):
    page = report(mixed())
    results = page.locator("table.gears td[data-title=Verification]")
    assert "10 ok · 2 failed" in page.text_content("#totals")
    assert "8 passed · 1 inconclusive · 1 skipped · 2 mismatch" in page.text_content("#totals")
    page.get_by_role("button", name="1 skipped").click()
    assert (listed(page), results.all_text_contents()) == (["doubtful"], ["skipped"])
    page.get_by_role("button", name="gears not passed 4").click()
    assert results.all_text_contents() == ["mismatch"] * 2 + ["inconclusive", "skipped"]
    page.get_by_role("button", name="Show all").click()
    assert len(listed(page)) == 5
    assert "not verified" not in page.text_content("#main")


def test_a_model_with_a_failed_gear_does_not_show_as_passed(report):
    badges = report(mixed()).locator("tr.model").first.locator(".badge")
    assert badges.all_text_contents() == ["mismatch", "mismatch"]


def test_regressions_are_counted_by_model_and_name_their_gears(report):
    worse = model(gear(1, nodes=500, sketch=(5.0, 5.0)), gear(4, nodes=500), name="net0")
    page = report([worse, zoo()[1]], baseline=zoo())
    assert "2 models with regressions" in page.text_content("#header")
    assert page.locator("tr.model:has(.badge:text-is('regression'))").count() == 2
    assert page.text_content("tr.model:has-text('net2') .badge") == "missing"
    assert page.text_content("#totals strong") == "2"
    page.locator("#changes").get_by_role("button", name="net0").first.click()
    for place in ("#changes", ".details"):
        notes = page.locator(f"{place} .note").all_text_contents()
        assert notes == ["1 gear: x[1,8]", "2 gears: x[1,8] · x[4,8]"]


def test_a_compilers_failure_shows_its_cause_its_log_and_its_time(report, tmp_path):
    script = 'echo "E19010: no parser for the operator $0"; echo please check the log; exit 1'
    blocks = [
        {"match": f"{op}*", "compile": {"command": ["sh", "-c", script, op]}}
        for op in ("Erf", "Mish")
    ]
    sources = make_zoo(tmp_path / "zoo", "Erf1.onnx", "Erf2.onnx", "Mish.onnx")
    page = report([])
    shutil.rmtree(tmp_path / "new")
    gearsweep.run(sources, out=tmp_path / "new", models=blocks, verify=False, workers=1)
    page.reload()
    causes = page.locator(".failure .message").all_text_contents()
    assert [cause.rpartition(": ")[2] for cause in causes] == [
        "no parser for the operator Erf",
        "no parser for the operator Mish",
    ]
    page.click("tr.model")
    assert page.text_content(".log").endswith("Erf\nplease check the log\n")
    assert "compile" in page.get_by_role("figure", name="Time by stage").text_content()


def test_on_a_phone_nothing_lies_off_screen(report):
    long = failure("gears: Reshape '/a/long/name/of/a/node' cannot take " + "these inputs, " * 8)
    broken = model(gear(1), gear(4, **long), name="vision/a_model_with_a_long_name_v2.onnx")
    page = report(
        [*zoo(), broken], baseline=[*zoo(), model(gear(1), gear(4), name=broken.model.model)]
    )
    page.set_viewport_size({"width": 390, "height": 800})
    page.click("tr.model")
    for part in page.locator(".badge, .error, .command button, .message, .detail").all():
        box = part.bounding_box()
        assert not box or box["x"] + box["width"] <= 390, part.text_content()
    message = page.locator(".failure .message")
    assert message.evaluate("e => e.scrollWidth <= e.clientWidth && e.clientWidth > 300")


def test_the_keyboard_follows_a_jump_and_show_more(report):
    page = report([*zoo(150), model(**failure(), name="bad")])
    page.get_by_role("button", name="Show more").press("Enter")
    assert focused(page) == "net99"
    page.click(".failure summary")
    page.locator(".failure").get_by_role("button", name="bad").press("Enter")
    assert (focused(page), opened(page)) == ("bad", ["bad"])
    assert page.evaluate("document.activeElement.className") == "disclose"


def test_the_charts_have_labels(report):
    page = report(zoo())
    for name in ("time taken against size of the source", "worker against time since the start"):
        drawn = page.get_by_role("img", name=name).locator("text").all_text_contents()
        assert set(name.split(" against ")) <= set(drawn)


def test_copied_goes_back_to_copy(report):
    page = report([model(**failure())])
    page.click("tr.model")
    button = page.locator(".details .command button")
    button.click()
    expect(button).not_to_have_text("Copy")
    expect(button).to_have_text("Copy")


@pytest.mark.parametrize("text", ["x[16,8]", "float32[16,8]", "newly_failing", "newly failing"])
def test_search_finds_what_gearsweep_itself_prints(report, text):
    page = report([*zoo(), model(gear(16, **failure()))], baseline=[*zoo(), model(gear(16))])
    page.get_by_role("searchbox").fill(text)
    assert listed(page) == ["m.onnx"]


def test_kept_nodes_waste_and_padding_are_shown(report):
    narrow = {"precision": "float16", "narrow_weight_share": 0.9, "narrow_flop_share": 0.75}
    kept = gear(1, kept_nodes=[KeptNode("square", "Pow", "it reaches 9e4")], **narrow)
    unsafe = Padding("x", 1, safe=False, max_error=0.3, cause="Softmax 's' reads it", dim="width")
    page = report([model(kept, waste=0.31, waste_powers_of_two=0.43, padding=[unsafe])])
    page.click("tr.model")
    details = page.text_content(".details")
    assert "float16 for 90% of weights and 75% of FLOPs" in details
    assert "Pow square stays float32: it reaches 9e4" in details
    assert page.text_content("dt:text('Expected waste') + dd") == "31%, powers of two 43%"
    assert "Padding width: unsafe, off by 0.3" in page.text_content(".details .error")


def test_a_back_ends_tile_leads_to_its_failures(report):
    results = zoo(2)
    for result, columns in zip(
        results, ({"verification": "passed"}, {"log": "no kernel"}), strict=True
    ):
        result.backends.append(
            BackendRow(model=result.model.model, gear=0, backend="qnn", **columns)
        )
    results[1].backends[0].fail("compiler", "it was refused")
    page = report(results)
    page.locator(".tile:has-text('Back end qnn')").get_by_role("button", name="1 failed").click()
    assert (opened(page), page.text_content(".log")) == (["net1"], "no kernel")


def test_a_page_that_cannot_list_every_model_says_so_and_keeps_the_worst(report, monkeypatch):
    monkeypatch.setattr(listing, "_MOST_MODELS", 4)
    monkeypatch.setattr(tables, "PART_MODELS", 3)
    failing = [model(**failure(), name=f"broken{n}") for n in range(3)]
    steady = [*zoo(5), *failing, model(**failure("read: truncated"), name="rare")]
    page = report([*steady, model(gear(1, nodes=500))], baseline=[*steady, model(gear(1))])
    assert listed(page) == ["m.onnx", "broken0", "broken1", "rare"]
    assert "lists 4 models" in page.text_content("#unlisted")
    assert "leaves out 6" in page.text_content("#unlisted")
    assert "6 ok · 4 failed" in page.text_content("#totals")
    assert "11 passed" in page.text_content("#totals")
    assert "4 models failed" in page.text_content("#header")
    assert page.locator(".failure .value").all_text_contents() == ["3 models", "1 model"]
    assert report(zoo(4)).locator("#unlisted").count() == 0


def test_a_page_lists_fewer_models_if_they_have_many_gears(report, monkeypatch):
    monkeypatch.setattr(listing, "_MOST_GEARS", 5)
    assert listed(report(zoo())) == ["net0", "net1"]


@pytest.fixture
def swept(report, tmp_path, in_process):
    """Sweep for real, into the folder whose report is open."""
    page = report([])
    shutil.rmtree(tmp_path / "new")

    def sweep(source, **options):
        done = gearsweep.run(source, out=tmp_path / "new", **options)
        page.reload()
        return page, done

    return sweep


def test_a_gear_that_a_compiler_refuses_has_still_passed(report):
    page = report([model(through(backend(error="compile: no", error_kind="compiler")))])
    assert page.locator("tr.model .badge").all_text_contents() == ["compiler", "passed"]
    assert page.text_content(".tile:has-text('Verification') small") == "1 passed"
    assert page.get_by_role("button", name="gears not passed").count() == 0
    page.click("tr.model")
    assert page.locator("table.gears .badge").all_text_contents() == [
        "compiler",
        "passed",
        "compiler",
    ]


@pytest.mark.parametrize(
    ("verdicts", "said"),
    [
        (["skipped"], {"every model is ok": "plain", "no gear is proved": "warn"}),
        (["passed", "inconclusive"], {"every model is ok": "plain", "1 gear not proved": "warn"}),
        (["passed"], {"every model is ok": "good"}),
    ],
)
def test_the_headline_is_green_only_if_every_gear_is_proved(report, verdicts, said):
    page = report([model(*(gear(1, verification=each) for each in verdicts))])
    badges = page.locator("#header .badge").all()
    assert {b.text_content(): b.get_attribute("class").split()[1] for b in badges} == said


def test_times_agree_after_a_run_that_only_adds_a_back_end(swept, tmp_path):
    zoo, options = make_zoo(tmp_path / "zoo", "a.onnx"), {"dim": {"batch": [1, 2]}}
    _, first = swept(zoo, **options)
    page, second = swept(zoo, compile={"command": ["sleep", "0.1"]}, **options)
    [before], [after] = (each.models["seconds"].to_pylist() for each in (first, second))
    assert after == pytest.approx(sum(second.stages["seconds"].to_pylist()))
    assert after > before + 0.2
    assert page.text_content("tr.model td:last-child") == page.text_content(
        ".tile:last-child strong"
    )
    page.click("tr.model")
    assert page.text_content(".details .note") == "kept from an earlier run: its verdict"


def test_overflows_are_one_cause_with_a_cure_to_copy(swept, tmp_path):
    for name, case in BREAKING.items():
        for copy in "ab":
            write(tmp_path / f"zoo/{name}-{copy}.onnx", case.model.SerializeToString())
    for number in range(2):
        write(tmp_path / f"zoo/cut{number}.onnx", case.model.SerializeToString()[:99])
    gears = [{"x": [4, 64]}]
    page, sweep = swept(tmp_path / "zoo", gears=gears, precision_mode="force_fp16")
    reasons = sweep.models["error_reason"].drop_null().to_pylist()
    overflows = sum("overflows" in reason for reason in reasons)
    assert overflows > 2
    [group] = page.locator(".failure:has-text('float16 overflows at')").all()
    assert group.locator(".value").text_content().startswith(f"{overflows} models")
    assert "2 models" in page.locator(".failure").last.text_content()

    name = max(sweep.gears.to_pylist(), key=lambda row: len(row["needs_float32"]))["model"]
    page.get_by_role("searchbox").fill(name)
    page.click("tr.model")
    cure = page.locator(".details .command").last
    file = tmp_path / "new/models" / name / "needs_float32.txt"
    assert str(file) in page.text_content(".details")
    assert cure.locator("code").text_content() + "\n" == file.read_text()
    assert cure.get_by_role("button", name="Copy").is_visible()
    cured = gearsweep.convert(
        tmp_path / "zoo" / name, tmp_path / "cured", gears=gears, keep_dtype=file
    )
    assert cured.gears["verification"].to_pylist() == ["passed"]


def test_a_long_log_shows_its_cause_also_under_the_filter_for_failed_compiles(swept, tmp_path):
    script = r"seq 5000; printf '\033[31mE19010: no parser for Erf\033[0m\n'; seq 5000; exit 1"
    page, _ = swept(make_zoo(tmp_path / "zoo", "a.onnx"), compile={"command": ["sh", "-c", script]})
    page.locator(".tile:has-text('Back end')").get_by_role("button", name="1 failed").click()
    assert page.text_content(".log mark") == "E19010: no parser for Erf\n"
    expect(page.locator(".log mark")).to_be_in_viewport()
    assert "cut: the whole log is compiled/gear0.log" in page.text_content(".log")
    assert "[31m" not in page.text_content(".log")


def test_a_phone_shows_size_and_time(report):
    page = report([model(gear(1))])
    assert not page.is_visible("text=1 kB · 500 ms")
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.is_visible("text=1 kB · 500 ms")


@pytest.mark.parametrize("typed", ["cafe", "CAFÉ", unicodedata.normalize("NFD", "café")])
def test_search_passes_over_accents(report, typed):
    names = [unicodedata.normalize(form, f"{form} café") for form in ("NFC", "NFD")]
    page = report([*zoo(), *(model(gear(1), name=name) for name in names)])
    page.get_by_role("searchbox").fill(typed)
    assert listed(page) == names


CONTRAST = """badge => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminance = (colours) => {
    for (canvas.fillStyle of colours) canvas.fillRect(0, 0, 1, 1);
    const linear = [...canvas.getImageData(0, 0, 1, 1).data].map((byte) => byte / 255)
      .map((x) => (x <= 0.04045 ? x / 12.92 : ((x + 0.055) / 1.055) ** 2.4));
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] + 0.05;
  };
  const behind = [];
  for (let at = badge; at; at = at.parentElement)
    behind.unshift(getComputedStyle(at).backgroundColor);
  const ratio = luminance(behind) / luminance([getComputedStyle(badge).color]);
  return Math.max(ratio, 1 / ratio);
}"""


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_badges_have_the_contrast_that_small_text_needs(report, scheme):
    page = report(mixed(), baseline=mixed())
    page.emulate_media(color_scheme=scheme)
    badges = page.locator(".badge").all()
    assert len({each.get_attribute("class") for each in badges}) == 4
    assert min(each.evaluate(CONTRAST) for each in badges) >= 4.5


def test_what_an_npu_leaves_is_ranked_in_the_report_and_the_summary(report, tmp_path, capsys):
    def blocked(*ops):
        return [BlockedNode(f"n{at}", op, "cpu", "it has no kernel") for at, op in enumerate(ops)]

    tail = {"path": "models/b/gear_0.onnx", "tail_path": "models/b/tail_0.onnx"}
    step = {"path": "models/d/gear_0.onnx", "context": 1024, "chunk": 128}
    page = report(
        [
            model(gear(1, blocked_nodes=blocked("Det", "Det", "Det", "TopK")), name="a"),
            model(gear(1, blocked_nodes=blocked("TopK"), **tail), name="b"),
            model(through(backend(cpu_nodes=[CpuNode(AWKWARD_TEXT, "TopK")])), name="c"),
            model(gear(1, **step), name="d"),
        ]
    )
    rows = page.locator("#blockers tr")
    assert [row.locator("td").all_text_contents()[:3] for row in rows.all()] == [
        ["TopK", "3 models", "on the CPU, on the CPU in npu"],
        ["Det", "1 model", "on the CPU"],
    ]
    page.get_by_role("button", name="TopK").click()
    assert listed(page) == ["a", "b", "c"]
    page.goto(page.url.partition("#")[0] + "#open=a&open=b&open=c&open=d")
    expect(page.locator(".details:visible")).to_have_count(4)
    notes = page.locator(".details .note").all_text_contents()
    assert "3 \N{MULTIPLICATION SIGN} Det, on the CPU: it has no kernel (n0, n1, n2)" in notes
    assert f"1 \N{MULTIPLICATION SIGN} TopK on the CPU ({AWKWARD_TEXT})" in notes
    assert "the host runs its tail, models/b/tail_0.onnx" in notes
    assert "a step gear for 128 new tokens, in a context of 1,024" in notes

    Progress(is_shown=True).summarise(gearsweep.load(tmp_path / "new"), 0)
    said = capsys.readouterr().out
    assert (
        "Back end npu: 1 passed; 1 with nodes on the CPU\nNot on the NPU: TopK in 3 models" in said
    )
    assert "Step gears: 1" in said and "Tails for the host: 1" in said
