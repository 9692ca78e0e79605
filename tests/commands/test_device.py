import pytest


def test_every_device_is_shown_in_80_columns(met, registry):
    for name in registry.devices:
        shown = met("device", "show", name).out
        assert max(map(len, shown.splitlines())) <= 80, name
        assert " 1 devices" not in shown


def test_out_holds_what_would_be_printed(met, tmp_path):
    assert met("device", "list", "--out", tmp_path / "devices").out == ""
    assert (tmp_path / "devices").read_text() == met("device", "list").out


T4 = 'schema = 1\n[[device]]\nid = "t4"\npeak_tflops = { fp16 = 60 }\n'


@pytest.mark.parametrize("key", ["schema", "id", "fp16"])
def test_a_key_in_capitals_is_named_as_the_cause(met, tmp_path, key):
    (tmp_path / "DEVICES.toml").write_text(T4)
    assert met("device", "list", "--tree", tmp_path).code == 0
    (tmp_path / "DEVICES.toml").write_text(T4.replace(key, key.upper()))
    assert met("device", "list", "--tree", tmp_path).refused(key.upper(), "lower case")
