"""Each format's own rules, on small invented files."""

from textwrap import dedent

import pytest

from met.errors import MetError
from met.manifests.images import read_image
from met.manifests.read import find_launches, sources_at
from met.manifests.values import shown


@pytest.fixture
def read(tmp_path):
    """Write files, and read the first of them or the whole folder."""

    def run(files, whole=False, **given):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(dedent(text).lstrip("\n"))
        path = tmp_path if whole else tmp_path / next(iter(files))
        found = find_launches(list(sources_at(path)), given)
        return found if whole else found.launches

    return run


def line(launch):
    return shown(" ".join(launch.arguments))


def pod(container, more=""):
    return f"kind: Pod\nspec:\n  containers:\n  - {container}\n  {more}\n"


@pytest.mark.parametrize(
    ("image", "version"),
    [
        ("vllm/vllm-openai:v0.24.0", "0.24.0"),
        ("mirror:5000/vllm/vllm-openai:v0.30.1-cu130@sha256:ab", "0.30.1"),
        ("rocm/vllm:rocm7.0.0_vllm_0.11.2_20251210", "0.11.2"),
        ("lmsysorg/sglang:v0.5.12.post1-rocm720-mi30x", "0.5.12.post1"),
        ("nvcr.io/nvidia/tensorrt-llm/release:1.3.0rc2", "1.3.0rc2"),
        ("vllm/vllm-openai:latest", None),
        ("nvcr.io/nvidia/vllm:25.09-py3", None),
        ("lmcache/vllm-openai:v0.3.9", None),
        ("team/vllm-server:2.1.0", None),
        ("team/app:0.24.0", None),
    ],
)
def test_a_tag_gives_a_version_only_where_it_is_the_engines(image, version):
    assert read_image(image).version == version


@pytest.mark.parametrize(
    ("options", "gpus"),
    [
        ("--gpus all", None),
        ("--gpus=4", 4),
        ("--gpus '\"device=0,2,5\"'", 3),
        ("--gpus all -e CUDA_VISIBLE_DEVICES=2,3", 2),
        ("--runtime nvidia -e NVIDIA_VISIBLE_DEVICES=1", 1),
        ("--device nvidia.com/gpu=0 --device nvidia.com/gpu=1", 2),
    ],
)
def test_docker_counts_its_gpus(read, options, gpus):
    (launch,) = read({"run.sh": f"docker run {options} vllm/vllm-openai m"})
    assert launch.site.gpus == gpus


def test_compose_follows_anchors_extends_and_its_env_files(read):
    compose = """
        x-gpu: &gpu
          image: vllm/vllm-openai:${TAG}
          gpus: [{driver: nvidia, count: 2}]
        services:
          a:
            <<: *gpu
            env_file: [a.env]
            entrypoint: sh -c 'vllm serve $$INNER -tp ${TP:?needed} --config /c/x.yaml'
            volumes: ["./conf:/c:ro"]
          b:
            extends: a
            entrypoint: [vllm, serve]
            command: ${OTHER:-${TAG}} --seed ${NONE}
            deploy: {replicas: 3}
    """
    files = {".env": "TAG=v0.24.0 # pinned\nexport TP='2'", "a.env": 'INNER="x/y"'}
    a, b = read({"compose.yaml": compose, **files, "conf/x.yaml": "max-model-len: 99"})
    assert (line(a), a.version, a.site.gpus) == ("x/y -tp 2 --config /c/x.yaml", "0.24.0", 2)
    assert (a.config, a.site.line) == ({"max-model-len": 99}, 8)
    assert (line(b), b.site.replicas, b.site.gpus) == ("v0.24.0 --seed ${NONE}", 3, 2)


def test_a_command_that_repeats_the_images_own_is_refused(read):
    service = "services:\n a:\n  image: %s\n  command: vllm serve m"
    (twice,) = read({"compose.yaml": service % "vllm/vllm-openai"})
    (once,) = read({"compose.yaml": service % "rocm/vllm"})
    assert [finding.code for finding in twice.site.findings] == ["program_given_twice"]
    assert (line(twice), line(once), once.site.findings) == ("m", "m", ())


def test_a_built_image_runs_its_dockerfile_once_in_a_folder(read):
    dockerfile = """
        ARG TAG=v0.35.0
        FROM vllm/vllm-openai:${TAG} AS base
        FROM base
        ENV MODEL=a/b \\
            # a comment
            TP=1
        WORKDIR /app
        COPY start.sh .
        ENTRYPOINT ["./start.sh"]
    """
    compose = "services:\n a:\n  build: .\n  environment: {TP: 4}\n  command: [--seed, 1]"
    script = '#!/bin/sh\nexec vllm serve $MODEL -tp $TP "$@"'
    (alone,) = read({"Dockerfile": dockerfile, "start.sh": script})
    assert (line(alone), alone.version, alone.site.line) == ("a/b -tp 1", "0.35.0", 9)
    (whole,) = read({"compose.yaml": compose}, whole=True).launches
    assert line(whole) == "a/b -tp 4 --seed 1"


def test_a_pod_takes_variables_and_files_from_config_maps_in_other_files(read):
    container = """image: vllm/vllm-openai
    args: [$(M), -tp, $(X_TP), --config, /etc/c/s.yaml, $$(M), $(LOST), "${LATER}"]
    envFrom: [{configMapRef: {name: c}, prefix: X_}]
    env: [{name: M, valueFrom: {configMapKeyRef: {name: c, key: model}}}]
    volumeMounts: [{name: v, mountPath: /etc/c}]"""
    files = {
        "a.yaml": pod(container, "volumes: [{name: v, configMap: {name: c}}]"),
        "b.yaml": "kind: ConfigMap\nmetadata: {name: c}\n"
        "data: {model: a/b, TP: '2', s.yaml: 'dtype: half'}",
    }
    (launch,) = read(files, whole=True).launches
    assert line(launch) == "a/b -tp 2 --config /etc/c/s.yaml ${M} ${LOST} ${LATER}"
    assert launch.config == {"dtype": "half"}


def test_a_required_affinity_names_the_gpus_and_a_preferred_one_does_not(read):
    terms = "[{matchExpressions: [{key: nvidia.com/gpu.product, operator: In, values: [A, B]}]}]"
    affinity = "affinity: {nodeAffinity: {%sDuringSchedulingIgnoredDuringExecution: %s}}"
    container = "{image: vllm/vllm-openai, args: [m]}"
    required = affinity % ("required", f"{{nodeSelectorTerms: {terms}}}")
    assert read({"a.yaml": pod(container, required)})[0].site.devices == ("A", "B")
    assert read({"a.yaml": pod(container, affinity % ("preferred", terms))})[0].site.devices == ()


@pytest.mark.parametrize(
    ("text", "words", "gpus"),
    [
        (
            "kind: InferenceService\nspec: {predictor: {model: {modelFormat: {name: huggingface},"
            " storageUri: 'hf://a/b', args: [--model_name=x, --max_model_len=9],"
            " resources: {limits: {nvidia.com/gpu: '1'}}}}}",
            "a/b --max_model_len=9",
            1,
        ),
        (
            "kind: LLMInferenceService\nspec: {model: {uri: 'hf://a/b'}, parallelism: {tensor: 2}}",
            "a/b --tensor-parallel-size 2",
            None,
        ),
        (
            "kind: Model\nspec: {engine: VLLM, url: 'hf://a/b', args: [--seed=1],"
            " resourceProfile: 'nvidia-gpu-l4:2'}",
            "a/b --seed=1",
            2,
        ),
        (
            "image: {repository: vllm/vllm-openai, tag: v0.24.0, command: [vllm, serve, m]}\n"
            "resources: {requests: {nvidia.com/gpu: 4}}",
            "m",
            4,
        ),
        ("resources: {accelerators: 'L4:2'}\nenvs: {M: m}\nrun: vllm serve $M", "m", 2),
        (
            "kind: LeaderWorkerSet\nspec: {leaderWorkerTemplate: {size: 3,"
            " leaderTemplate: {spec: {containers: [{command: [sh, -c, 'ray start; vllm serve m'],"
            " resources: &r {limits: {nvidia.com/gpu: 8}}}]}},"
            " workerTemplate: {spec: {containers: [{command: [ray, start], resources: *r}]}}}}",
            "m",
            24,
        ),
        ('{"items": [{"containers": [{"command": ["vllm", "serve", "m"]}]}]}', "m", None),
    ],
    ids=["kserve", "kserve-llm", "kubeai", "chart", "skypilot", "ray-workers", "json"],
)
def test_operators_and_charts_give_their_launch(read, text, words, gpus):
    (launch,) = read({"a.yaml": text})
    assert (line(launch), launch.site.gpus) == (words, gpus)


def test_a_unit_splits_only_a_lone_variable(read):
    unit = """
        [Service]
        Environment="A=--x 1" B=2
        EnvironmentFile=-/etc/default/llm.env
        ExecStart=/bin/old
        ExecStart=
        ExecStart=-/bin/vllm serve ${M} \\
        # a comment
            $A "${A}" --y=${B}
    """
    (launch,) = read({"a.service": unit, "llm.env": "M=a/b\nB=3"})
    assert (launch.arguments, launch.site.line) == (("a/b", "--x", "1", "--x 1", "--y=3"), 6)


def test_a_podman_unit_is_a_container(read):
    unit = "[Container]\nImage=vllm/vllm-openai:v0.24.0\nAddDevice=nvidia.com/gpu=0\nExec=--model m"
    (launch,) = read({"a.container": unit})
    assert (line(launch), launch.version, launch.site.gpus) == ("--model m", "0.24.0", 1)


def test_markdown_reads_commands_and_not_prose_or_other_code(read):
    page = """
        Run `vllm serve prose`.
        ```sh
        export M=a/b
        ```
        1. Then:
           ```console
           $ vllm serve $M \\
           >   -tp 2
           INFO it's starting (vllm serve
           ```
        ```python
        os.system("vllm serve no")
        ```
        ~~~yaml
        services: {a: {image: vllm/vllm-openai, command: c/d}}
        ~~~
    """
    found = [(line(launch), launch.site.line) for launch in read({"a.md": page})]
    assert found == [("a/b -tp 2", 7), ("c/d", 15)]


def test_a_script_reads_what_it_sources_writes_and_applies(read):
    script = """
        HERE="$(cd "$(dirname "$0")" && pwd)"
        source "$HERE/vars.env"
        pip install "vllm[audio]==0.30.1"
        mkdir -p d && cat <<EOF | sudo tee d/c.yaml
        seed: $SEED
        EOF
        echo "dtype: half" >> d/c.yaml
        vllm serve $M --config ./d/c.yaml
        kubectl apply -f - <<EOF
        apiVersion: v1
        containers: [{command: [vllm, serve, $M-2]}]
        EOF
    """
    first, second = read({"a.sh": script, "vars.env": "M=m\nSEED=7"})
    assert (first.config, first.version) == ({"seed": 7, "dtype": "half"}, "0.30.1")
    assert (line(second), second.site.line) == ("m-2", 11)


def test_a_folder_skips_what_is_unrelated_and_lists_what_it_cannot_read(read, tmp_path):
    (tmp_path / "blob").write_bytes(b"\0\xff" * 9)
    files = {
        "a.sh": "vllm serve m --config c.yaml",
        "c.yaml": "model: m\nmax-model-len: 9",
        "other.yaml": "a: [",
        "chart/t.yaml": "image: vllm/vllm-openai\nargs: {{ .Values.args }}",
        ".git/x.sh": "vllm serve hidden",
    }
    found = read(files, whole=True)
    assert [line(launch) for launch in found.launches] == ["m --config c.yaml"]
    assert [(error.file[-12:], error.line) for error in found.unread] == [("chart/t.yaml", 2)]


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\nb: c: hf_secret\n", r"a.yaml:2: is not valid YAML \(mapping values[^_]*$"),
        ("a: 1\n{{- if .Values.on }}\nb: 2\n", "a.yaml:2: is a template"),
        ("a: 1\ncommand: [vllm, serve, '{{ .Values.model }}']", "a.yaml:2: is a template"),
        ("a:\n\tb: 1", "(?s)a.yaml:2: .*not with tabs"),
        ("a: *nowhere", "a.yaml:1: uses an alias"),
        (BOMB, "limit of 500,000 YAML nodes"),
        ("[" * 100_000, "limit of 32 levels"),
        (f"command: ['{'$(A)' * 50_000}']\nenv: {{A: {'x' * 200_000}}}", "limit of 200,000 steps"),
        ("#" * (5 << 20), "limit of 4 MiB"),
    ],
    ids=[
        "syntax",
        "template",
        "quoted-template",
        "tab",
        "alias",
        "aliases",
        "nesting",
        "references",
        "size",
    ],
)
def test_bad_yaml_gets_one_error(read, text, message):
    with pytest.raises(MetError, match=message):
        read({"a.yaml": text})


def test_a_slurm_job_gives_its_gpus_unless_it_spans_nodes(read):
    job = "#!/bin/bash\n#SBATCH --gres=gpu:h100:4\n#SBATCH --nodes=%d\nsrun vllm serve m"
    (one,), (two,) = read({"a.sbatch": job % 1}), read({"a.sbatch": job % 2})
    assert (one.site.gpus, one.site.devices, two.site.gpus) == (4, ("h100",), None)
