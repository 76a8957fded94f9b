"""Addresses, as users give them and as they are shown."""


def bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def whole_url(given: str) -> str:
    return (given if "://" in given else f"http://{given}").rstrip("/")


def base_of(url: str) -> str:
    return whole_url(url).removesuffix("/v1")
