import re

import pytest

from tests.plans import QWEN_27B


@pytest.fixture
def save(met, tmp_path):
    def saved(name, device, *flags, format="plan"):
        met(
            "plan",
            QWEN_27B,
            "--device",
            device,
            *flags,
            "--format",
            format,
            "--out",
            tmp_path / name,
        )
        return tmp_path / name

    return saved


def test_one_plan_in_two_formats_is_the_same(met, save):
    done = met("circuit", "diff", save("a", "b200"), save("b", "b200", format="json"))
    assert (done.code, done.out) == (0, "The plans are the same.\n")


@pytest.mark.parametrize("format", ["table", "markdown"])
def test_two_devices_differ_in_words(met, save, format):
    done = met("circuit", "diff", save("a", "h100"), save("b", "b200"), "--format", format)
    assert done.code == 1
    for words in (
        "mlp.down_proj",
        "marlin",
        "flashinfer",
        "rule linear.",
        "kv_cache_bytes",
        "roofline_us",
    ):
        assert words in done.out


def test_two_engines_differ_only_where_their_kernels_do(met, save):
    old, new = save("a", "h100"), save("b", "h100", "--engine", "reference")
    document = met("circuit", "diff", old, new, "--format", "json").json
    moved = {each["site"] for each in document["sites"]}
    assert document["kernels_differ"] and "mlp.down_proj" in moved and "self_attn.attn" not in moved


def test_a_plan_saved_on_windows_is_the_same(met, save):
    old, new = save("a", "b200"), save("b", "b200")
    new.write_bytes(old.read_text().replace("\n", "\r\n").encode("utf-16"))
    assert met("circuit", "diff", old, new).code == 0


def test_a_damaged_plan_is_named_with_its_line(met, save):
    old, new = save("a", "b200"), save("b", "b200")
    lines = old.read_text().splitlines(keepends=True)
    new.write_text("".join(lines[:12]))
    assert met("circuit", "diff", old, new).refused(f"{new}:12", "cut short")
    new.write_text("".join([*lines[:11], "group x\n", *lines[12:]]))
    assert met("circuit", "diff", old, new).refused(f"{new}:12")
    assert met("circuit", "diff", old, save("c", "b200", format="table")).refused(
        "not a saved plan"
    )


@pytest.mark.parametrize("format", ["plan", "json"])
@pytest.mark.parametrize("number", ["9" * 400, "NaN", "-Infinity", "1e999"], ids=lambda n: n[:9])
@pytest.mark.parametrize("key", ["weights_bytes", "dram_gb_per_s"])
def test_a_number_that_no_plan_holds_is_refused_by_name(met, save, format, number, key):
    good, bad = save("a", "b200"), save("b", "b200", format=format)
    bad.write_text(re.sub(rf'({key}(?:=|": ))[\d.]+', rf"\g<1>{number}", bad.read_text()))
    assert met("circuit", "diff", good, bad).refused(key)


def test_a_table_given_twice_is_refused(met, save):
    good, merged = save("a", "b200"), save("b", "b200")
    merged.write_text(re.sub(r"(?m)^time .*\n", r"\g<0>\g<0>", merged.read_text()))
    assert met("circuit", "diff", good, merged).refused("cannot be read")


def test_a_name_that_is_not_utf8_survives_in_json(met, save):
    good, odd = save("a", "b200"), save("b", "b200")
    odd.write_text(re.sub(r"checkpoint=\S+", r'checkpoint="caf\\udce9"', odd.read_text()))
    found = met("circuit", "diff", good, odd, "--format", "json").json
    assert found["new"]["model"]["checkpoint"] == "caf\udce9"
