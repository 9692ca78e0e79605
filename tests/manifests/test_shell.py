"""Shell scripts. Where a script needs no outside value, bash itself gives the expected words."""

import shutil
import subprocess

import pytest

from met.errors import MetError
from met.manifests.read import Source, find_launches
from met.manifests.values import shown


def launches(script, **given):
    return find_launches([Source("start.sh", script)], given).launches


def lines(script, **given):
    return [shown(" ".join(launch.arguments)) for launch in launches(script, **given)]


DECIDED = [
    "vllm serve m # -tp 8",
    "vllm serve m#1 'a b' \"c d\" e\\ f ''",
    "vllm serve m \\\n  --a 1 \\\n  `# why` \\\n  --b 2",
    "vllm serve m --a=b\\\n  --c \"x\\\ny\"",
    "vllm serve m --j '{\"a\": 1}' --k {\\\"a\\\":1} --l \"{\\\"a\\\": {\\\"b\\\": 2}}\"",
    'A=1; B="x $A  y"; vllm serve m $B "$B" ${B}z "$A $A" "$A"$A\'$A\'',
    'vllm serve ${M:-a/b} "${N:-c d}" ${O:-"e f" g} ${P:+no} ${Q:-${R:-h}} "${S:-}"',
    'E=; vllm serve m ${E-no} ${E:-yes} ${E+set} "${E:+no}" $E',
    ': "${TP:=4}"; K=v; vllm serve m -tp $TP ${K:+--key-name "$K"}',
    'o=(--a "1 2"\n # --no\n --b); o+=(3); e=(); vllm serve m "${o[@]}" "${e[@]}" ${o[1]} ${#o[@]}',
    'o=(a b); vllm serve m ${o[@]+"${o[@]}"} "${o[*]}"',
    'A="--a 1"; A+=" --b 2"; A="$A --c"; vllm serve m $A',
    "N=2; vllm serve m $((N * 4)) $(( ($N + 1) / 2 )) $((32*1024))",
    "P=/x/Org/Name.v1; G=0,1; vllm serve m ${P##*/} ${P%.*} ${P#/x/} ${P,,} ${G//,/ }",
    "M=b; if [ $M = a ]; then T=1; elif [[ $M == b* && -z ${U:-} ]]; then T=2; else T=3; fi\n"
    "vllm serve m $T",
    'N=4; [ "$N" -gt 2 ] && A=big || A=small; (( N > 8 )) && A=huge; vllm serve m $A',
    'A=(); if [ -n "$UNSET" ]; then A+=(--x); fi\n'
    '! [ -z "$UNSET" ] || A+=(--y); vllm serve m "${A[@]}"',
    'E=false; A=; if $E; then A=--x; fi; if [ "$E" != "true" ]; then A=--y; fi; vllm serve m $A',
    "S=l; case $S in s|m) T=1;; l) T=2;; *) T=3;; esac; vllm serve m $T",
    'go() { local t=$1; shift; vllm serve "$@" -tp $t; }; t=9; go 2 a --x; go 4 b; vllm serve c $t',
    "for m in a b; do for t in {1..2}; do vllm serve $m $t; done; done",
    'T=1; while [[ $# -gt 0 ]]; do case $1 in -t) T=$2; shift 2;; esac; done; vllm serve m $T "$@"',
    'T=1; while getopts "t:" o; do T=$OPTARG; done; M=$1; vllm serve ${M:-m} $T',
    "T=1; (T=2); vllm serve m $T",
    'C="vllm serve m --a 1"; $C; C=(vllm serve n); "${C[@]}"; eval "vllm serve o \'p q\'"',
    "set -- a --b; vllm serve \"$@\"",
    "echo vllm serve no >/dev/null; cd . && vllm serve m --a 1 2>&1 --b 2 | cat",
    "cat >/dev/null <<EOF\nvllm serve no\nEOF\nvllm serve m",
    "declare -A T=([a]=2 [b]=4); K=b; T[c]=8; vllm serve m ${T[$K]} ${T[c]}",
    "A=$(echo a b); vllm serve m $A",
    "J=$(cat <<EOF\n{\"a\": 1}\nEOF\n)\nvllm serve m --j \"$J\"",
]  # fmt: skip


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize("script", DECIDED)
def test_a_script_gives_the_words_that_bash_gives(script):
    stand_in = "vllm() { shift; printf '%s\\0' \"$@\"; printf '\\1'; }\n"
    done = subprocess.run(
        ["bash", "-c", stand_in + script],
        capture_output=True,
        text=True,
        env={"PATH": "/bin:/usr/bin"},
    )
    expected = [tuple(call.split("\0")[:-1]) for call in done.stdout.split("\1")[:-1]]
    assert expected
    assert [launch.arguments for launch in launches(script)] == expected


@pytest.mark.parametrize(
    "command",
    [
        "exec vllm serve m",
        "nohup sudo -E -u me nice -n 5 /opt/venv/bin/vllm serve m > log 2>&1 &",
        "uv run --with flashinfer vllm serve m",
        "env A=1 timeout 5m python3 -u -m vllm.entrypoints.openai.api_server m",
        "python -m vllm.entrypoints.launchers.api_server.entry m",
        "python -m vllm.entrypoints.cli.main serve m",
        '"$PYTHON" -m sglang.launch_server m',
        '"$VENV"/bin/vllm serve m',
        "srun --gres=gpu:1 trtllm-serve serve m",
        "bash -lc 'source ~/.bashrc; vllm serve m'",
        "bash -c 'vllm serve \"$@\"' -- m",
        "tmux new -d -s llm 'vllm serve m'",
        "ssh box 'cd /srv && vllm serve m'",
        "ssh box <<EOF\nvllm serve m\nEOF",
        "docker exec -it box vllm serve m",
        "docker run -itd -p8000:8000 --name vllm --ipc=host $OPTIONS vllm/vllm-openai m",
        "sudo podman run --rm --entrypoint bash any/image -c 'vllm serve m'",
        "docker run --entrypoint '' vllm/vllm-openai vllm serve m",
        "apptainer run --nv docker://vllm/vllm-openai:v0.24.0 m",
        'start() { vllm serve m; }\ncase "$1" in start) start;; stop) pkill -f "vllm serve";; esac',
        "only_when_sourced() { vllm serve m; }",
        'if [ -z "$NEEDED" ]; then echo "usage: vllm serve X"; exit 1; fi\nvllm serve m',
        'if [ -n "$START" ]; then vllm serve m; fi',
        "until vllm serve m; do sleep 1; done",
        "vllm serve --help; vllm bench serve --model x; vllm serve m",
    ],
)
def test_a_server_is_found_behind_its_wrapper(command):
    assert lines(command) == ["m"]


@pytest.mark.parametrize(
    ("script", "line"),
    [
        ("vllm serve m -tp $TP", "m -tp ${TP}"),
        ("N=$(nvidia-smi -L | wc -l); vllm serve m -tp $N", "m -tp ${N}"),
        ("vllm serve m -tp $((N * 2))", "m -tp ${N}"),
        ('read -ra I <<< "0 1"; vllm serve m -tp ${#I[@]}', "m -tp ${I}"),
        ("vllm serve <model> -tp 2", "${model} -tp 2"),
        ('T=1; if [ "$BIG" = 1 ]; then T=8; fi; vllm serve m -tp $T', "m -tp ${T}${BIG}"),
        ('A=(--a 1); [ -f x ] && A+=(--b); vllm serve m "${A[@]}"', "m --a 1 ${A}"),
        ("if [ -f x ]; then T=2; else T=2; fi; vllm serve m -tp $T", "m -tp 2"),
    ],
)
def test_what_only_a_run_would_know_is_a_gap_by_name(script, line):
    assert lines(script) == [line]


def test_a_given_variable_fills_its_gap_and_beats_a_default():
    script = "N=$(nproc); vllm serve ${M:-a} -tp $N $REST"
    assert lines(script, M="b", N="2", REST="") == ["b -tp 2"]


def test_only_exported_variables_reach_the_server():
    (launch,) = launches("A=1; export B=2; set -a; C=3; set +a; D=4; E=5 env F=6 vllm serve m")
    assert launch.site.environment == {"B": "2", "C": "3", "E": "5", "F": "6"}


def test_a_blank_after_a_backslash_is_refused_and_a_lost_flag_is_noted():
    def codes(script):
        return [finding.code for finding in launches(script)[0].site.findings]

    assert codes("vllm serve m \\ \n --a 1") == ["continuation_spoilt"]
    assert codes("vllm serve m \\\n # --a 1 \\\n --b 2") == ["flag_cut_off"]
    assert codes("vllm serve m \\\n --a 1") == []


def test_a_fault_counts_only_where_it_meets_the_launch():
    with pytest.raises(MetError, match=r"start.sh:2: is not valid shell"):
        lines("A=1\nvllm serve m --x 'open\n")
    assert lines("vllm serve m\n\necho (") == ["m"]


def test_nothing_is_run(tmp_path):
    mark = tmp_path / "mark"
    lines(f"touch {mark}; vllm serve $(touch {mark}) `touch {mark}` > {mark}")
    assert not mark.exists()


@pytest.mark.parametrize(
    "script",
    [
        "A=xx\n" + "A=$A$A\n" * 40,
        "for a in {1..999}; do for b in {1..999999}; do :; done; done",
        "( " * 3000 + "a" + " )" * 3000,
        'S=\'bash -c "$S"\'; export S; bash -c "$S"',
    ],
    ids=["doubling", "loops", "nesting", "recursion"],
)
def test_a_script_past_a_limit_is_refused(script):
    with pytest.raises(MetError, match="limit"):
        lines(script)
