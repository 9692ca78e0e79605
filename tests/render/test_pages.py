"""Every page, as Chromium shows it."""

import json
import re
import shlex
import shutil
from itertools import combinations
from math import log

import pytest

from tests.render.names import CHECKPOINT, DEVICE, KERNEL

PAGES = (
    *("plan", "too big", "no kernel", "diff", "matrix", "sim", "search", "nearest", "nothing fits"),
    *("marked plan", "marked diff", "marked sim", "marked search"),
    *("estimate", "marked estimate", "no estimate"),
)
DESK, PHONE = {"width": 1200, "height": 800}, {"width": 360, "height": 740}
UNITS = {"": 1, "ns": 1e-3, "us": 1, "ms": 1e3, "s": 1e6, "%": 0.01}
UNITS |= {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


@pytest.fixture(scope="module")
def tab():
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on the PATH")
    pytest.importorskip("playwright")
    pytest.importorskip("matplotlib")
    from tools.pictures import chromium

    with chromium() as browser:
        yield browser.new_page()


@pytest.fixture
def show(tab, written):
    """Open a command's page, and return its JSON."""

    def open_page(name, viewport=DESK):
        tab.set_viewport_size(viewport)
        tab.goto(written(name).as_uri())
        return json.loads(written(name, "json").read_bytes())

    return open_page


def complaints(tab, path):
    """What the console said, and every request but the page's own."""
    found = []
    listeners = {
        "console": lambda message: found.append(message.text),
        "pageerror": lambda error: found.append(error.message),
        "request": lambda request: found.append(request.url),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.goto(path.as_uri())
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    return [each for each in found if each != path.as_uri()]


def says(text, value):
    """Whether the first figure of `text` is `value`, in us or bytes, to the digits shown."""
    number, unit = re.search(r"(\d[\d,]*\.?\d*) ?(%|[nmu]?s\b|[KMG]?i?B\b|)", text).groups()
    step = 10.0 ** -len(number.partition(".")[2])
    return abs(float(number.replace(",", "")) - value / UNITS[unit]) <= 0.5001 * step


def tiles(tab):
    found = tab.eval_on_selector_all(
        ".tiles > div", "all => all.map(it => [...it.children].map(each => each.innerText))"
    )
    return {label: rest for label, *rest in found}


def rows(tab, heading):
    header, *body = tab.locator(f'section:has(h2:text-is("{heading}")) tr').evaluate_all(
        "all => all.map(row => [...row.cells].map(cell => cell.textContent))"
    )
    return [dict(zip(header, each, strict=True)) for each in body]


def boxes(tab, selector):
    found = tab.locator(selector).evaluate_all(
        "all => all.map(it => ({text: it.textContent, ...it.getBoundingClientRect().toJSON()}))"
    )
    return [each for each in found if each["width"] or each["height"]]


def overlapping(found):
    return [
        (a["text"], b["text"])
        for a, b in combinations(found, 2)
        if min(a["right"], b["right"]) - max(a["left"], b["left"]) > 1
        and min(a["bottom"], b["bottom"]) - max(a["top"], b["top"]) > 3  # a line's own leading
    ]


def overflows(tab):
    return tab.evaluate("document.documentElement.scrollWidth > innerWidth")


def on_axis(ticks, centre, box, scale=log):
    """Read a mark's value off the first and last tick labels, as a person would."""

    def value(tick):
        return scale(float(tick["text"].replace("k", "e3")))

    first, last = ticks[0], ticks[-1]
    share = (centre(box) - centre(first)) / (centre(last) - centre(first))
    return value(first) + share * (value(last) - value(first))


def plotted(tab, svg, y_scale=log, x_scale=log):
    """Each mark's tooltip, x and y, the last two on their axes' scales."""
    texts = boxes(tab, f"{svg} text")
    x_title, y_title, *_ = (i for i, it in enumerate(texts) if not it["text"][0].isdigit())
    xs, ys = texts[:x_title], texts[x_title + 1 : y_title]
    return [
        (
            mark["text"],
            on_axis(xs, lambda it: it["left"] + it["right"], mark, x_scale),
            on_axis(ys, lambda it: it["top"] + it["bottom"], mark, y_scale),
        )
        for mark in reversed(boxes(tab, f"{svg} g:has(> title)"))
    ]


def test_the_checks_can_fail(tab, tmp_path):
    bad = tmp_path / "bad.html"
    bad.write_text(
        '<img src="absent.png"><script>broken()</script><div style="width:3000px">a</div>'
        '<p style="position:absolute;top:0">b</p><p style="position:absolute;top:0">c</p>'
    )
    found = complaints(tab, bad)
    assert (tmp_path / "absent.png").as_uri() in found
    assert "broken is not defined" in found
    assert overflows(tab)
    assert overlapping(boxes(tab, "p")) == [("b", "c")]
    assert says("1.50 ms", 1504)
    assert not says("1.50 ms", 1506)


@pytest.mark.parametrize("name", PAGES)
def test_a_page_is_silent_loads_nothing_and_fits_any_screen(tab, written, name):
    assert complaints(tab, written(name)) == []
    names = tab.eval_on_selector_all("[id]", "all => all.map(it => it.id)")
    assert len(names) == len(set(names))
    for viewport in (DESK, PHONE):
        tab.set_viewport_size(viewport)
        assert not overflows(tab)
        assert overlapping(boxes(tab, "svg text, .lane span, .key li")) == []


def test_text_and_charts_follow_the_theme(tab, show):
    def brightness(selector, style):
        colour = tab.locator(selector).first.evaluate(f"it => getComputedStyle(it).{style}")
        return sum(map(int, re.findall(r"\d+", colour)[:3])) / 3

    show("plan")
    for scheme, sign in (("dark", 1), ("light", -1)):
        tab.emulate_media(color_scheme=scheme)
        paper = brightness("section", "backgroundColor")
        for ink in (brightness("td", "color"), brightness("svg text", "fill")):
            assert sign * (ink - paper) > 120


@pytest.mark.parametrize("name", ["plan", "search", "sim", "estimate"])
def test_no_two_entries_of_a_legend_differ_by_colour_alone(tab, show, name):
    show(name)
    legends = tab.eval_on_selector_all(
        ".key",
        """all => all.map(key => [...key.querySelectorAll("i")].map(getComputedStyle).map(it =>
            [it.clipPath, it.borderRadius, it.borderStyle, it.borderWidth, it.width,
             it.backgroundImage.replace(/rgba?\\(.*?\\)/g, "")].join()))""",
    )
    assert legends
    assert all(len(set(looks)) == len(looks) > 1 for looks in legends)


def test_a_plans_figures_are_those_of_its_json(tab, show):
    plan = show("plan")
    shown, time = tiles(tab), plan["time"]
    assert (shown["Runs"][0], shown["Fits"][0]) == ("yes", "yes")
    for label, key in (("Step estimate", "estimate"), ("At most", "upper"), ("Roofline",) * 2):
        assert says(shown[label][0], time[f"{key.lower()}_us"])
    assert says(tab.locator(".ticks").first.locator("span").last.inner_text(), time["estimate_us"])
    groups = {(each["site"], each["kernel"]): each for each in plan["groups"]}
    kernels = rows(tab, "Kernels")[:-1]
    assert len(kernels) > 10
    for row in kernels:
        group = groups[row["site"], row["kernel"]]
        assert int(row["n"]) == group["count"]
        assert says(row["roofline"], group["roofline_us"])


@pytest.mark.parametrize("viewport", [DESK, PHONE], ids=["desk", "phone"])
def test_each_site_is_drawn_where_its_json_puts_it(tab, show, viewport):
    plan = show("plan", viewport)
    groups = {f"{each['site']}: {each['kernel']}": each for each in plan["groups"]}
    marks = plotted(tab, "svg:visible")
    products = {name for name, each in groups.items() if each["op"] in ("linear", "attention")}
    assert products <= {tip.partition(",")[0] for tip, _, _ in marks}
    for tip, x, y in marks:
        group = groups[tip.partition(",")[0]]
        assert x == pytest.approx(log(group["flops"] / group["traffic_bytes"]), abs=0.05)
        assert y == pytest.approx(log(group["flops"] / group["estimate_us"] / 1e6), abs=0.12)


@pytest.mark.parametrize("name", ["plan", "too big"])
def test_memory_is_drawn_to_scale_against_capacity(tab, show, name):
    memory = show(name)["memory"]
    (weights, _, cache), (limit, capacity) = boxes(tab, ".bar b"), boxes(tab, ".bar i")
    byte_px = (capacity["left"] + 1 - weights["left"]) / memory["total_bytes"]
    cache_bytes = memory["kv_cache_bytes" if memory["fits"] else "request_cache_bytes"]
    assert weights["width"] == pytest.approx(memory["weights_bytes"] * byte_px, abs=2)
    assert cache["width"] == pytest.approx(cache_bytes * byte_px, abs=2)
    assert (cache["right"] <= limit["right"] + 1) == memory["fits"] == (name == "plan")
    legend = [each.rpartition(":")[2] for each in tab.locator(".bar + .key li").all_inner_texts()]
    assert all(
        map(says, legend[::2], (memory["weights_bytes"], cache_bytes, memory["total_bytes"]))
    )


def test_a_plan_that_cannot_run_gives_no_time(tab, show):
    show("no kernel")
    assert [tiles(tab)[label][0] for label in ("Runs", "Step estimate")] == ["NO", "-"]
    assert tab.locator(".lanes").count() == 0


def test_a_diffs_figures_are_those_of_its_json(tab, show):
    diff = show("diff")
    assert [row["site"] for row in rows(tab, "Sites that moved")] == [
        each["site"] for each in diff["sites"]
    ]
    keys = ("roofline_us", "estimate_us", "upper_us")
    times_us = [diff[side]["time"][key] for key in keys for side in ("old", "new")]
    for row, bar, time_us in zip(
        rows(tab, "Time of the step"), boxes(tab, ".meter b"), times_us, strict=True
    ):
        assert says(row["time"], time_us)
        full_px = boxes(tab, ".meter")[0]["width"]
        assert bar["width"] == pytest.approx(full_px * time_us / max(times_us), abs=1)
    assert tiles(tab)["Fits"] == ["yes", "was NO"]


def test_each_cell_of_the_matrix_opens_its_own_plan(tab, show):
    matrix = show("matrix", PHONE)
    plans, buttons = [each["plan"] for each in matrix["cells"]], tab.locator(".heat button").all()
    assert len(plans) == 6
    for button, plan in zip(buttons, plans, strict=True):
        assert tab.locator("[popover]:visible").count() == 0
        if plan["runs"]:
            assert says(button.inner_text(), plan["time"]["estimate_us"])
            assert ("*" in button.inner_text()) == (plan["time"]["basis"] != "measured")
        else:
            assert button.inner_text() == "no kernel"
        button.click()
        opened = tab.locator("[popover]:visible")
        assert plan["device"]["id"] in opened.locator("h2").inner_text()
        assert plan["digest"][:8] in opened.inner_text()
        opened.get_by_text("Close").click()
    assert all(each["path"] in tab.text_content("main") for each in matrix["drifts"])
    assert matrix["drifts"]


def test_a_simulations_figures_are_those_of_its_json(tab, show):
    result = show("sim")
    shown = tiles(tab)
    for label, key in (("Simulated", "total"), ("Roofline", "roofline"), ("Stalled", "stall")):
        assert says(shown[label][0], result[f"{key}_ns"] / 1e3)
    assert says(shown["Roofline"][1], result["flops"])
    assert says(shown["Loaded"][0], result["loaded_bytes"])
    for row, stall in zip(rows(tab, "Where it waits"), result["stalls"], strict=True):
        assert row["waits for"] == stall["waits_for"]
        assert says(row["total"], stall["total_ns"] / 1e3)
    for row, stream in zip(rows(tab, "Streams"), result["streams"], strict=True):
        assert says(row["used"], stream["utilisation"])
    assert "tpu.novel" in tab.inner_text("main")
    assert "wait for copy from %hbm" in tab.locator(".lanes").last.inner_html()


def test_a_searchs_figures_are_those_of_its_json(tab, show):
    candidates = show("search")["candidates"]
    safe, risky = rows(tab, "These hold at the bound"), rows(tab, "These are at risk")
    assert [each["at_risk"] for each in candidates] == [False] * len(safe) + [True] * len(risky)
    columns = {
        "users": "concurrency",
        "tok/s/GPU": "tokens_per_s_per_gpu",
        "cost/M": "cost_per_million_tokens",
        "replicas": "replicas",
        "TPOT ms": "tpot_ms",
        "TPOT upper": "tpot_upper_ms",
        "TTFT ms": "ttft_ms",
        "TTFT upper": "ttft_upper_ms",
    }
    for row, candidate in zip(safe + risky, candidates, strict=True):
        assert row["device"] == candidate["device"]
        assert [key for name, key in columns.items() if not says(row[name], candidate[key])] == []
    best = candidates[0]
    assert tab.locator("pre").first.inner_text() == best["command"]
    _, x, y = plotted(tab, "svg.wide >> nth=0 >>", float)[0]
    assert x == pytest.approx(log(best["tpot_ms"]), abs=0.02)
    assert y == pytest.approx(best["tokens_per_s_per_gpu"], rel=0.06)


def test_an_estimates_figures_are_those_of_its_json(tab, show):
    estimate = show("estimate")
    shown, at = tiles(tab), estimate["at_percentile"]
    assert (shown["Targets hold at the bound"][0] == "yes") == estimate["meets_targets"]
    assert says(shown["TTFT, p95"][0], 1e3 * at["ttft_ms"])
    assert says(shown["TPOT, p95"][0], 1e3 * at["tpot_ms"])
    assert says(shown["Capacity, requests/s"][0], estimate["capacity_requests_per_s"])
    for row, spread in zip(rows(tab, "Times"), estimate["latency"].values(), strict=True):
        assert [name for name, time_ms in spread.items() if not says(row[name], time_ms)] == []
    assert tab.inner_text("pre") == estimate["check_command"]


def test_percentiles_are_drawn_where_the_json_puts_them(tab, show):
    for index, spread in enumerate(show("estimate")["latency"].values(), 4):
        marks = plotted(tab, f"svg.wide >> nth={index} >>", float, float)
        for (_, time_ms, share), at in zip(marks, (50, 95, 99), strict=True):
            assert time_ms == pytest.approx(spread[f"p{at}"], abs=0.02 * spread["p99"])
            assert share == pytest.approx(at, abs=2)


def test_the_rate_curve_marks_this_load_and_a_knee_that_another_run_confirms(
    tab, show, met, commands
):
    estimate = show("estimate")
    (_, rate, ttft), (_, knee, knee_ttft) = plotted(tab, "svg.wide >> nth=0 >>", x_scale=float)
    assert rate == pytest.approx(4, rel=0.02)
    assert ttft == pytest.approx(log(estimate["at_percentile"]["ttft_ms"]), abs=0.1)
    assert 0 < knee < estimate["peak_requests_per_s"]

    def log_ttft(rate):
        again = met(*commands["estimate"], "--rate", rate, "--format", "json").json
        return log(again["at_percentile"]["ttft_ms"])

    assert knee_ttft == pytest.approx(log_ttft(knee), abs=0.15)
    assert log_ttft(1.5 * knee) - knee_ttft > log(1.5)


def test_the_queue_and_the_cache_are_drawn_over_the_whole_run(tab, show):
    estimate = show("estimate")
    queue = "svg.wide >> nth=2 >>"
    (running,), (waiting,) = (
        boxes(tab, f'{queue} path[style*="--{colour}"]') for colour in ("blue", "orange")
    )
    ticks = boxes(tab, f"{queue} text")
    titles = [index for index, tick in enumerate(ticks) if tick["text"].isalpha()]
    xs, ys = ticks[: titles[0]], ticks[titles[0] + 1 : titles[1]]
    corner = {"left": running["right"], "right": running["right"]}
    corner |= {"top": running["top"], "bottom": running["top"]}
    end_s = on_axis(xs, lambda box: box["left"] + box["right"], corner, float)
    most = on_axis(ys, lambda box: box["top"] + box["bottom"], corner, float)
    assert end_s == pytest.approx(estimate["requests"] / estimate["requests_per_s"], rel=0.05)
    assert most == pytest.approx(estimate["running"], abs=0.5)
    assert waiting["height"] > 0


def test_a_server_that_does_not_start_has_no_charts_and_says_why(tab, show):
    assert show("no estimate")["notes"][0] in tab.inner_text("main")
    assert tab.locator("svg").count() == 0


def test_a_search_with_no_candidate_says_why(tab, show):
    limit = show("nearest")["limited_by"]
    assert tiles(tab)["Nearest miss"] == ["1 x l40s", limit]
    assert show("nothing fits")["notes"][0] in tab.inner_text("main")


@pytest.mark.parametrize(
    ("name", "names"),
    [
        ("marked plan", (CHECKPOINT, DEVICE)),
        ("marked diff", (CHECKPOINT, DEVICE)),
        ("marked search", (CHECKPOINT, DEVICE)),
        ("marked estimate", (CHECKPOINT, DEVICE)),
        ("marked sim", (KERNEL,)),
        ("matrix", (CHECKPOINT,)),
    ],
)
def test_markup_in_a_name_stays_text(tab, show, name, names):
    show(name)
    assert [each for each in names if each not in tab.text_content("main")] == []
    assert tab.locator("img, u, script").count() == 0


def test_a_command_copied_from_the_page_keeps_the_name_whole(tab, show):
    show("marked search")
    assert shlex.split(tab.locator("pre").first.inner_text())[2].endswith(CHECKPOINT)
