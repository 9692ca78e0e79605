"""A Hub that misbehaves gives one error that names the cause, in time, and poisons no cache."""

import time

import pytest

from tests.checkpoint.files import LLAMA, LLAMA_PARAMETERS, PASS, llama_tensors, safetensors

WEIGHTS = safetensors(llama_tensors() | {"model.extra.weight": ("BF16", [100])})
WITH_HEADER_BYTES = 2 * LLAMA_PARAMETERS + 200
INFO, LISTING, CONFIG, SHARD = "/revision/", "/tree/", "config.json", "model.safetensors"
PAGE = b"<!doctype html><title>Sign in to the network</title>"


@pytest.fixture
def show(hub, met, monkeypatch):
    hub.add("acme/tiny", {CONFIG: LLAMA, SHARD: WEIGHTS})
    monkeypatch.setattr("met.checkpoint.hub_requests.WAIT_SECONDS", 3)
    return lambda: met("model", "show", "acme/tiny", "--format", "json")


def status(code, **headers):
    return lambda handler: handler.reply(code, **headers)


def stall(handler):
    time.sleep(6)


def trickle(handler):
    handler.send_response(200)
    handler.send_header("Content-Length", "8000")
    handler.end_headers()
    for _ in range(12):
        handler.wfile.write(b" ")
        time.sleep(0.5)


def page(handler):
    handler.reply(200, PAGE, Content_Type="text/html")


BAD_TOKEN = status(401, X_Error_Message="Invalid credentials in Authorization header")
DISABLED = status(403, X_Error_Message="Access to this resource is disabled.")


@pytest.mark.parametrize(
    ("where", "fault", "words"),
    [
        (LISTING, stall, "timed out after 3 seconds"),
        (INFO, trickle, "timed out after 3 seconds"),
        (SHARD, trickle, "timed out after 3 seconds"),
        (INFO, status(429), "rate-limiting"),
        (SHARD, status(429, Retry_After=5), "rate-limiting"),
        (INFO, status(500), "HTTP 500"),
        (CONFIG, status(500), "HTTP 500"),
        (INFO, BAD_TOKEN, "did not accept your token"),
        (INFO, DISABLED, "has been disabled"),
        (INFO, page, "proxy"),
        (SHARD, page, "proxy"),
        (SHARD, status(206), "reply was empty"),
    ],
)
def test_a_fault_gives_one_error_that_names_it(hub, show, where, fault, words):
    hub.faults[where] = fault
    failed = show()
    assert failed.refused(words) and len(failed.err.splitlines()) == 2
    hub.faults.clear()
    assert show().json["weights_bytes"] == WITH_HEADER_BYTES  # control


@pytest.mark.parametrize("code", [429, 503])
def test_one_failure_on_a_header_is_retried_in_silence(hub, show, monkeypatch, code):
    monkeypatch.setattr("met.checkpoint.hub_requests.WAIT_SECONDS", 30)
    failures = [code]
    hub.faults[SHARD] = lambda handler: handler.reply(failures.pop()) if failures else PASS
    shown = show()
    assert (failures, shown.json["weights_bytes"], shown.err) == ([], WITH_HEADER_BYTES, "")


def test_a_page_that_passes_for_the_config_does_not_stay_in_the_cache(hub, show):
    commit, _ = hub.revisions["acme/tiny", "main"]
    hub.faults[CONFIG] = lambda handler: handler.send_file(CONFIG, PAGE, commit)
    assert show().refused("proxy's page")
    hub.faults.clear()
    assert show().json["weights_bytes"] == WITH_HEADER_BYTES
