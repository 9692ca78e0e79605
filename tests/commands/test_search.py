import json

LOAD = ("--input-tokens", 512, "--output-tokens", 64, "--max-gpus", 1)
UNHEARD_OF = {
    "architectures": ["NovelForCausalLM"],
    "model_type": "novel",
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "torch_dtype": "bfloat16",
}


def test_a_guessed_model_is_called_one(met, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(UNHEARD_OF))
    for checkpoint, guessed in ((tmp_path, True), ("Qwen/Qwen3-8B", False)):
        command = ("search", checkpoint, "--device", "l40s", *LOAD)
        assert met(*command, "--format", "json").json["guessed"] is guessed
        assert ("GUESSED" in met(*command).out) is guessed


def test_the_notes_are_those_of_the_deployment_put_forward(met):
    def notes(*flags):
        found = met("search", "Qwen/Qwen3-8B", *LOAD, *flags, "--format", "json").json
        return " ".join(found["notes"])

    for target_ms in (1000, 1):  # the best, then the nearest miss
        said = notes("--device", "gb10", "--tpot-ms", target_ms)
        assert "Unverified figures of gb10" in said and "0.85 utilization" in said
    assert "gb10" not in notes("--device", "gb10,h100-sxm", "--tpot-ms", 30)
