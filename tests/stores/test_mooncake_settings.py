"""Mooncake's config files, with the keys that vLLM's guide and Mooncake's own package give."""

import json

import pytest

from greenroom.config import KVTransfer
from greenroom.errors import ConfigError
from greenroom.stores.mooncake import read_settings

BASICS = {"master_server_address": "127.0.0.1:50051", "global_segment_size": "2GB", "local_buffer_size": "1GB"}
VLLM_KEYS = {"mode": "embedded", "enable_offload": False, "tenant_id": "default", "device_name": ""}
MOONCAKE_KEYS = {
    "global_segment_size": str(2 << 30),
    "device_name": None,
    "enable_ssd_offload": False,
    "ssd_offload_path": "",
    "enable_client_http_server": False,
    "client_http_port": 9300,
}


@pytest.fixture
def read(tmp_path, monkeypatch):
    def read(keys, role="kv_both", **extra):
        (path := tmp_path / "mooncake.json").write_text(json.dumps(BASICS | keys))
        monkeypatch.setenv("MOONCAKE_CONFIG_PATH", str(path))
        transfer = KVTransfer(kv_connector="MooncakeStoreConnector", kv_role=role, kv_connector_extra_config=extra)
        return read_settings(transfer)

    return read


@pytest.mark.parametrize("keys", [VLLM_KEYS, MOONCAKE_KEYS])
def test_keys_that_change_nothing_are_taken(read, keys):
    settings = read(keys, load_async=True, lookup_async=False, lookup_rpc_port=0, save_decode_cache=True)
    assert (settings.master_server_address, settings.lent_bytes) == ("127.0.0.1:50051", 2 << 30)


@pytest.mark.parametrize(
    ("name", "value"),
    [("enable_offload", True), ("enable_ssd_offload", True), ("tenant_id", "a"), ("save_decode_cache", True), ("x", 0)],
)
def test_a_key_that_asks_for_what_is_missing_is_refused_by_name(read, name, value):
    with pytest.raises(ConfigError, match=f"`{name}`"):
        read({name: value}, "kv_consumer")
