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
