"""Config files in the forms that vLLM reads."""

import shlex

import pytest

from greenroom.cli.main import read_command


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("no-enable-prefix-caching: true", "--no-enable-prefix-caching"),
        ("no_enable_prefix_caching: yes", "--no-enable-prefix-caching"),
        ("no-enable-prefix-caching: false\nno-enforce-eager: false", ""),
        ('uvicorn-log-level: "warning"', "--log-level warning"),
        ("quantization: None\nrevision: ''\ntokenizer: false\nlora-modules: []", ""),
        ("max-model-len: 32_768\nmax-num-seqs: 1_024", "--max-model-len 32768 --max-num-seqs 1024"),
        ("speculative-config.method: ngram\nspeculative-config.prompt_lookup_max: 5", "-sc.prompt_lookup_max 5"),
        ("""speculative-config: '{"method": "none"}'""", "-sc.method none"),
        ("""allowed-origins: '["*"]'""", """--allowed-origins '["*"]'"""),
        ("<<: [{port: 1, seed: 2}, {seed: 3, host: a}]\nport: 4", "--port 4 --seed 2 --host a"),
        ("---\n# nothing yet", ""),
    ],
)
def test_a_file_is_the_same_as_its_flags(tmp_path, text, flags):
    (path := tmp_path / "serve.yaml").write_text(text)
    assert read_command(["serve", "m", "--config", str(path)]) == read_command(["serve", "m", *shlex.split(flags)])
