"""Written deployments, against the platforms' own schemas and against `met check`."""

import json
from importlib.resources import files

import kubernetes_validate
import pytest
import yaml
from jsonschema import validate

from met.errors import MetError
from met.manifests.engines import PLATFORMS
from met.manifests.write import WorkerPool, write_deployment

MODEL = "Qwen/Qwen3-32B-FP8"
LINES = {
    "vllm@0.35": f"vllm serve {MODEL} --max-model-len 4096 --tensor-parallel-size %d",
    "sglang@0.5.14": f"python -m sglang.launch_server --model-path {MODEL} --tp-size %d",
    "trtllm@1.3": f"trtllm-serve {MODEL} --tp_size %d",
}


def pool(engine, gpus=2, device="h100-sxm", vendor="nvidia", **more):
    line = LINES[engine] % gpus
    return WorkerPool(line=line, engine=engine, device=device, vendor=vendor, gpus=gpus, **more)


CASES = {
    **{engine: [pool(engine, replicas=3)] for engine in LINES},
    "amd": [pool("vllm@0.35", device="mi300x", vendor="amd")],
    **{
        f"{engine} pools": [
            pool(engine, role="prefill", replicas=2),
            pool(engine, 8, role="decode", nodes=2),
        ]
        for engine in ("vllm@0.35", "sglang@0.5.14")
    },
}


def validate_file(platform, text):
    documents = list(yaml.safe_load_all(text))
    if platform == "compose":
        schema = files("check_jsonschema") / "builtin_schemas/vendor/compose-spec.json"
        validate(documents[0], json.loads(schema.read_text()))
        return
    for document in documents:
        if document["kind"] == "LeaderWorkerSet":  # Only its pods have a published schema here.
            group = document["spec"]["leaderWorkerTemplate"]
            pods = (group["leaderTemplate"], group["workerTemplate"])
            documents += [{"apiVersion": "v1", "kind": "Pod", **pod} for pod in pods]
        else:
            kubernetes_validate.validate(document, "1.34", strict=True)


@pytest.mark.parametrize("platform", ["compose", "kubernetes"])
@pytest.mark.parametrize("case", CASES)
def test_a_file_is_valid_and_gives_back_its_pools(met, tmp_path, platform, case):
    text = write_deployment(platform, MODEL, CASES[case])
    validate_file(platform, text)
    (tmp_path / "out.yaml").write_text(text)
    checked = met("check", tmp_path / "out.yaml", "--format", "json")
    keys = ("checkpoint", "device", "gpus", "replicas", "verdict")
    found = [(one["settings"]["tp"], *map(one.get, keys)) for one in checked.json["servers"]]
    wanted = [(one.gpus, MODEL, one.device, one.gpus, one.replicas, "yes") for one in CASES[case]]
    assert found == wanted, checked.out


@pytest.mark.parametrize(("platform", "key"), [("compose", "ipc"), ("kubernetes", "args")])
def test_the_schemas_catch_a_misspelt_key(platform, key):
    text = write_deployment(platform, MODEL, CASES["amd"]).replace(f"{key}:", f"{key}s:")
    with pytest.raises(Exception, match=f"{key}s"):
        validate_file(platform, text)


def test_each_node_has_its_own_rank_and_only_the_first_is_probed():
    text = write_deployment("compose", MODEL, [pool("vllm@0.35", 16, nodes=2)])
    first, second = yaml.safe_load(text)["services"].values()
    ending = "--nnodes 2 --node-rank %d --master-addr ${LEADER_ADDRESS:?}"
    assert " ".join(first["command"]).endswith(ending % 0)
    assert " ".join(second["command"]).endswith(ending % 1 + " --headless")
    assert ("healthcheck" in first, "healthcheck" in second) == (True, False)


def test_what_an_engine_cannot_do_is_refused():
    with pytest.raises(MetError, match="across nodes"):
        write_deployment("compose", MODEL, [pool("trtllm@1.3", 16, nodes=2)])


def test_each_node_label_names_its_own_device(registry):
    products = PLATFORMS["products"]
    assert {name: registry.device(label).id for name, label in products.items()} == {
        name: name for name in products
    }


@pytest.mark.parametrize("platform", ["compose", "kubernetes"])
def test_a_search_writes_its_winner(met, tmp_path, platform):
    load = "--input-tokens 512 --output-tokens 64 --tpot-ms 40 --device l40s --tp 2 --no-pools"
    written = ("--emit", platform, "--out", tmp_path / "out.yaml")
    best = met("search", MODEL, *load.split(), *written, "--format", "json").json["candidates"][0]
    (server,) = met("check", tmp_path / "out.yaml", "--format", "json").json["servers"]
    assert (server["verdict"], server["device"], server["gpus"]) == ("yes", "l40s", 2)
    for name in ("tp", "max_model_len"):
        assert server["settings"][name] == best[name]
    assert server["settings"].get("kv_dtype", "auto") == best["kv_dtype"]
