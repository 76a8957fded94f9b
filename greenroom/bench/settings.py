"""The flags of `greenroom bench`."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from greenroom.config import Settings, Text, about

Size = Annotated[int, Meta(ge=1, le=10**7)]


class BenchSettings(Settings, kw_only=True, frozen=True):
    model: Annotated[Text | None, about("The model's name; unset, the first that the server lists")] = None
    api_key: Annotated[Text | None, about("Sent as a bearer token; unset, OPENAI_API_KEY")] = None
    concurrency: Annotated[
        list[Size] | None, about("Clients that each wait for a reply before they go on; several make a sweep")
    ] = None
    rate: Annotated[
        list[Annotated[float, Meta(ge=0.001, le=1e6)]] | None,
        about("Mean arrivals a second, at random times, in place of --concurrency; several make a sweep"),
    ] = None
    requests: Annotated[
        Size | None, about("Requests, or chats, in a run; unset, 4 a client, 20 s of arrivals, or the whole file")
    ] = None
    prompts: Annotated[
        Literal["random", "shared-prefix", "many-turn"], about("The kind of made-up prompts, if there is no --file")
    ] = "random"
    file: Annotated[Text | None, about("JSON Lines: a request body with `prompt` or `messages` on each line")] = None
    chat: Annotated[bool, about("Send made-up prompts as chats, as many-turn always does")] = False
    input_len: Annotated[Size, about("Words, of about one token each, in a prompt or a turn")] = 128
    output_len: Annotated[Size, about("Tokens in a reply")] = 64
    spread: Annotated[float, Meta(ge=0, lt=1), about("Both lengths vary by up to this share")] = 0.0
    prefix_len: Annotated[Size, about("Words that shared-prefix and many-turn prompts all start with")] = 512
    turns: Annotated[Size, about("Turns in a many-turn chat")] = 4
    extra_body: Annotated[
        dict[str, Any] | None, about("JSON to add to every request; a field that is null is left out")
    ] = None
    seed: Annotated[int | None, about("Seeds the prompts; unset, they are new each time, so no cache has them")] = None
    timeout: Annotated[float, Meta(gt=0, le=1e6), about("Seconds of silence after which a request fails")] = 600
    json: Annotated[Text | None, about("A file to write the results to")] = None
    plot: Annotated[Text | None, about("A .png, .svg or .pdf file for latency against throughput")] = None
    compare: Annotated[list[Text] | None, about("Earlier --json files to show and plot too")] = None
