import anthropic
import openai


def sdk_clients(server, key="unused"):
    """The two official clients. They check every reply against their own types."""
    options = {"api_key": key, "max_retries": 0, "_strict_response_validation": True}
    return openai.OpenAI(base_url=f"{server.url}/v1", **options), anthropic.Anthropic(base_url=server.url, **options)
