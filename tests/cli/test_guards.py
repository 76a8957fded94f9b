"""A setting that should protect the server does so, or stops the start."""

import shlex
import subprocess

import pytest

from greenroom.cli.guards import GUARDS
from greenroom.cli.main import read_command
from greenroom.config import flag
from greenroom.errors import ConfigError

VARIABLES = "GREENROOM_API_KEY", "VLLM_API_KEY", "GREENROOM_ADMIN_KEY", "GREENROOM_DATA_PARALLEL_KEY"
NO_KEYS = "", " ", " " * 20, "\n", "${THE_KEY_FROM_THE_VAULT}", "$(THE_KEY_FROM_THE_VAULT)", "$THE_KEY_FROM_THE_VAULT"
NO_KEYS += "$THE_KEY_FROM_VAULT_2", "$the_vaults_api_key", "%THE_KEY_FROM_THE_VAULT%", "$(cat /run/secrets/key)"
NO_KEYS += '""', "[]"
ORIGINS = """--allowed-origins '["https://app.invalid"]'"""


@pytest.fixture(autouse=True)
def without_keys(monkeypatch):
    for variable in VARIABLES:
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -keyout key -out certificate"
    subprocess.run(make.split(), cwd=folder, check=True, capture_output=True)
    (folder / "empty").touch()
    return folder


def config_of(*words):
    return read_command(["serve", "m", *words])[1]["config"]


@pytest.mark.parametrize("name", GUARDS)
@pytest.mark.parametrize("value", ["", "null", "~", '""', "None", "false", "#secret", "[~]", "\n  -"])
def test_a_guard_without_a_value_in_a_file_is_refused_by_its_line(tmp_path, name, value):
    (path := tmp_path / "serve.yaml").write_text(f"port: 1\n{flag(name)[2:]}: {value}\n")
    with pytest.raises(ConfigError, match=f"serve.yaml, line 2: {flag(name)} "):
        config_of("--config", str(path))


@pytest.mark.parametrize(
    "value",
    [
        "[]",
        "' '",
        '"secret\\n"',
        "|\n  secret",
        "{{ secret }}",
        "[[secret]]",
        "${SECRET}",
        "!ENV SECRET",
        "[!a secret]",
    ],
)
def test_a_malformed_key_in_a_file_is_refused_by_its_line_and_not_shown(tmp_path, value):
    (path := tmp_path / "serve.yaml").write_text(f"api-key: {value}\n")
    with pytest.raises(ConfigError, match=r"line 1: .*--api-key") as caught:
        config_of("--config", str(path))
    assert "secret" not in str(caught.value).lower().replace(str(path).lower(), "")


@pytest.mark.parametrize("key", NO_KEYS)
def test_a_key_that_is_none_is_refused_by_its_source(monkeypatch, key):
    for name in ("--api-key", "--admin-key", "--data-parallel-key"):
        with pytest.raises(ConfigError, match=name):
            config_of(name, key)
    for variable in VARIABLES:
        with monkeypatch.context() as patch, pytest.raises(ConfigError, match=variable):
            patch.setenv(variable, key)
            config_of()


def test_a_keys_last_newline_matters_only_where_clients_must_send_it(monkeypatch):
    monkeypatch.setenv("GREENROOM_DATA_PARALLEL_KEY", "s" * 32 + "\n")
    assert config_of().data_parallel_key == "s" * 32 + "\n"
    monkeypatch.setenv("GREENROOM_API_KEY", "secret\n")
    with pytest.raises(ConfigError, match="GREENROOM_API_KEY has a line break"):
        config_of()


def test_a_blank_variable_is_harmless_where_it_guards_nothing(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "")
    assert config_of("--api-key", "$ecret with spaces").api_key == ["$ecret with spaces"]
    assert read_command(["run-batch", "m", "-i", "in", "-o", "out"])[1]["config"].api_key is None


@pytest.mark.parametrize(
    "variable", ["GREENROOM_API_KEYS", "GREENROOM_API_KEY_FILE", "VLLM_ADMIN_KEY", "VLLM_SSL_CERTFILE"]
)
def test_a_variable_that_only_looks_like_a_guard_is_refused(monkeypatch, variable):
    monkeypatch.setenv("GREENROOM_PORT", "tcp://10.0.0.1:8000")  # as Kubernetes sets it for the Service
    assert config_of().port == 8000
    monkeypatch.setenv(variable, "secret")
    with pytest.raises(ConfigError, match=f"does not read {variable}"):
        config_of()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--config ''", "--config is blank"),
        ("--api-key one two --admin-key two", "--admin-key is also an --api-key"),
        ("--ssl-certfile ''", "--ssl-certfile"),
        ("--ssl-certfile ' '", "from --ssl-certfile ' '"),
        ("--ssl-certfile certificate", "unencrypted key from --ssl-certfile"),
        ("--ssl-keyfile key", "--ssl-keyfile needs --ssl-certfile"),
        ("--ssl-ca-certs certificate --ssl-cert-reqs 2", "needs --ssl-certfile"),
        ("{tls} --ssl-cert-reqs 2", "--ssl-cert-reqs needs --ssl-ca-certs"),
        ("{tls} --ssl-ca-certs certificate", "--ssl-ca-certs needs --ssl-cert-reqs"),
        ("{tls} --ssl-ca-certs empty --ssl-cert-reqs 2", "from --ssl-ca-certs 'empty'"),
        ("""--allowed-origins '["*", "https://app.invalid"]'""", "--allowed-origins has '\\*'"),
        ("""--allowed-origins '["*"]' --allow-credentials""", "--allow-credentials with"),
        ("--allow-credentials", "needs --allowed-origins"),
        (f"{ORIGINS} --allowed-methods []", "--allowed-methods is an empty list"),
        (f"""{ORIGINS} --allowed-methods '["get"]'""", "--allowed-methods has 'get'"),
        (f"""{ORIGINS} --allowed-headers '["a, b"]'""", "--allowed-headers has 'a, b'"),
        ("""--allowed-hosts '["*.app.invalid"]'""", "--allowed-hosts has"),
    ],
)
def test_guards_that_would_not_work_are_refused(monkeypatch, certificates, flags, cause):
    monkeypatch.chdir(certificates)
    with pytest.raises(ConfigError, match=cause):
        config_of(*shlex.split(flags.format(tls="--ssl-certfile certificate --ssl-keyfile key")))


def test_origins_must_be_as_browsers_send_them():
    for origin in ("*", "http://localhost:3000", "https://[::1]:8443", "chrome-extension://abc", "tauri://localhost"):
        assert config_of("--allowed-origins", f'["{origin}"]').allowed_origins == [origin]
    for origin in (" ", "null", "app.invalid", "https://a.invalid/", "https://*.invalid", "https://a.invalid:443"):
        with pytest.raises(ConfigError, match="as browsers send it"):
            config_of("--allowed-origins", f'["{origin}"]')
