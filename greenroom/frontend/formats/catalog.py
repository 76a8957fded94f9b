# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)
"""The formats that models write, and vLLM's names for them."""

import re

from greenroom.frontend.formats.descriptions import BareKeys, CallFormat, Channels, Format, Tags, ThinkTags

# Calls as JSON objects

PLAIN_JSON = CallFormat("json", bare_start="{", separator="; ")
HERMES = CallFormat(
    "json", ("<tool_call>",), "</tool_call>", line_break="\n", signs=("<tool_call>", '"name"', '"arguments"')
)
LLAMA = PLAIN_JSON._replace(
    openers=("<|python_tag|>", "<|python_start|>"),
    closer="<|python_end|>",
    arguments_key="parameters",
    usual_wrapping=("", ""),
    turn_ends=("<|eom_id|>",),
    signs=('{"name"', '"parameters"', "ipython"),
)
INTERNLM = CallFormat(
    "json",
    ("<|action_start|><|plugin|>",),
    "<|action_end|>",
    arguments_key="parameters",
)
JSON_LIST = CallFormat("json", separator=", ", listed=True)
GRANITE = JSON_LIST._replace(
    openers=("<|tool_call|>", "<tool_call>"),
    closer="</tool_call>",
    bare_start="[",
    usual_wrapping=("<|tool_call|>", ""),
    signs=("<|tool_call|>",),
)
JAMBA = JSON_LIST._replace(openers=("<tool_calls>",), closer="</tool_calls>")
NEMOTRON = JSON_LIST._replace(openers=("<TOOLCALL>",), closer="</TOOLCALL>")
MISTRAL_LIST = JSON_LIST._replace(openers=("[TOOL_CALLS]",))
PHI = JSON_LIST._replace(openers=("<|tool_call|>",), closer="<|/tool_call|>", bare_start="[", signs=("<|/tool|>",))
# What vLLM's template for Phi-4-mini asks for. Without its bracket the opener would be a word of ordinary text.
FUNCTOOLS = CallFormat("json", ("functools[",), "]", separator=", ", signs=("functools[",))

# Calls as Python

PYTHON_LIST = CallFormat("python", separator=", ", listed=True)
PYTHONIC = PYTHON_LIST._replace(
    openers=("<|python_start|>", "<|python_tag|>"),
    closer="<|python_end|>",
    bare_start="[",
    usual_wrapping=("", ""),
    turn_ends=LLAMA.turn_ends,
    signs=("[func_name1(",),
)
LFM = PYTHON_LIST._replace(openers=("<|tool_call_start|>",), closer="<|tool_call_end|>", signs=("List of tools: ",))
OLMO = CallFormat("python", ("<function_calls>",), "</function_calls>", separator="\n")

# A name in markup, then arguments as one object

MISTRAL = CallFormat("named", ("[TOOL_CALLS]",), middle="[ARGS]", id_marker="[CALL_ID]")
DEEPSEEK_V31 = CallFormat(
    "named",
    ("<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>"),
    "<｜tool▁calls▁end｜>",
    separator="",
    head="<｜tool▁call▁begin｜>",
    middle="<｜tool▁sep｜>",
    tail="<｜tool▁call▁end｜>",
)
DEEPSEEK_V3 = DEEPSEEK_V31._replace(
    separator="\n",
    head="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    middle="\n```json\n",
    tail="\n```<｜tool▁call▁end｜>",
)
KIMI = CallFormat(
    "named",
    ("<|tool_calls_section_begin|>", "<|tool_call_begin|>"),
    "<|tool_calls_section_end|>",
    separator="",
    head="<|tool_call_begin|>",
    middle="<|tool_call_argument_begin|>",
    tail="<|tool_call_end|>",
    id_prefix="functions.",
    signs=("tool_declare<|im_middle|>",),
)
GEMMA = CallFormat(
    "named",
    ("<|tool_call>",),
    "<tool_call|>",
    head="call:",
    arguments=BareKeys('<|"|>'),
    turn_ends=("<|tool_response>", "<turn|>"),
)

# A name in markup, then a tag for each argument

QWEN_XML = CallFormat(
    "named",
    ("<tool_call>", "<function="),
    "</tool_call>",
    line_break="\n",
    head="<function=",
    middle=">",
    tail="\n</function>",
    arguments=Tags("\n<parameter=", ">", "</parameter>", padding="\n"),
    signs=("<tool_call>", "<function=", "<parameter="),
)
SEED = QWEN_XML._replace(
    openers=("<seed:tool_call>",),
    closer="</seed:tool_call>",
    arguments=Tags("\n<parameter=", ">", "</parameter>"),
    signs=(),
)
GLM = CallFormat(
    "named",
    ("<tool_call>",),
    tail="\n</tool_call>",
    arguments=Tags("\n<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>"),
    turn_ends=("<|observation|>",),
    signs=("<tool_call>", "<arg_key>", "<arg_value>"),
)
MINICPM = CallFormat(
    "named",
    ('<function name="',),
    middle='">',
    tail="</function>",
    arguments=Tags('<param name="', '">', "</param>", verbatim=("<![CDATA[", "]]>")),
)


def _invocations(block: str, namespace: str = "", after_key: str = '">', after_json_key: str = "") -> CallFormat:
    """Many models write `invoke` and `parameter` tags, each family with a prefix of its own."""
    invoke = f'<{namespace}invoke name="'
    return CallFormat(
        "named",
        (f"<{block}>", invoke),
        f"</{block}>",
        separator="\n",
        line_break="\n",
        head=invoke,
        middle='">',
        tail=f"\n</{namespace}invoke>",
        arguments=Tags(f'\n<{namespace}parameter name="', after_key, f"</{namespace}parameter>", "", after_json_key),
        signs=(f"<{block}>", invoke),
    )


def _dsml(block: str, namespace: str = "｜DSML｜") -> CallFormat:
    return _invocations(namespace + block, namespace, '" string="true">', '" string="false">')


MINIMAX = _invocations("minimax:tool_call")
DEEPSEEK_V32 = _dsml("function_calls")
DEEPSEEK_V4 = _dsml("tool_calls")
DEEPSEEK_V41 = _dsml("calls", "｜DSML｜ ")
STEP = _invocations("", "steptml:")._replace(
    openers=("<｜tool_calls_begin｜>",),
    closer="<｜tool_calls_end｜>",
    head='<｜tool_call_begin｜>function<｜tool_sep｜><steptml:invoke name="',
    tail="\n</steptml:invoke><｜tool_call_end｜>",
    signs=("<steptml:invoke",),
)

# Replies that are a row of messages

HARMONY = Channels(
    start="<|start|>",
    role="assistant",
    header_starts=("<|channel|>", "to=", "assistant to=", "assistant<|channel|>"),
    header_ends=("<|message|>",),
    message_ends=("<|end|>", "<|call|>", "<|return|>"),
    reasoning="<|channel|>analysis<|message|>",
    answer="<|channel|>final<|message|>",
    aside="<|channel|>commentary<|message|>",
    call_headers=(
        "<|channel|>commentary to=functions.{name}<|message|>",
        " to=functions.{name}<|channel|>commentary<|message|>",
    ),
    reasoning_sign="<|channel|>analysis",
    # Without the prefix, a recipient may be one of the model's built-in tools.
    recipient=re.compile(r"to=(?P<certain>functions\.)?(?P<name>[^\s<]+)"),
    content_types=(" <|constrain|>json", "<|constrain|>json", " json"),
    ends_at_call=True,
    turn_ends=("<|call|>", "<|return|>"),
    signs=("<|channel|>", "<|message|>"),
)
MUSE = Channels(
    start="<|start|>",
    role="assistant",
    header_starts=("to=", "assistant to="),
    header_ends=("<|message|>",),
    message_ends=("<|eom|>", "<|eot|>"),
    reasoning=" to=self<|message|>",
    answer=" to=user<|message|>",
    aside=" to=commentary<|message|>",
    call_headers=(" to={name}<|message|>",),
    reasoning_sign="to=self<",
    recipient=re.compile(r"(?P<certain>to=)(?!(?:self|user|commentary)<)(?P<name>[^\s<]+)"),
    call=_invocations("atem:function_calls", "atem:"),
    turn_ends=("<|eot|>",),
)
INKLING = Channels(
    start="<|message_model|>",
    role="",
    header_starts=(),
    header_ends=("<|content_thinking|>", "<|content_text|>", "<|content_invoke_tool_json|>"),
    message_ends=("<|end_message|>", "<|content_model_end_sampling|>"),
    reasoning="<|content_thinking|>",
    answer="<|content_text|>",
    aside="<|content_text|>",
    call_headers=("{name}<|content_invoke_tool_json|>",),
    reasoning_sign="<|content_thinking|>",
    recipient=re.compile(r"(?P<name>[^<>]*)(?P<certain><\|content_invoke_tool_json\|>)"),
    call=CallFormat("json", bare_start="{", arguments_key="args"),
    ends_last_message=True,
    turn_ends=("<|content_model_end_sampling|>",),
)

# Where several fit a template, the first counts.
FORMATS: tuple[Format, ...] = (
    HARMONY, QWEN_XML, GLM, MINIMAX, DEEPSEEK_V32, DEEPSEEK_V4, DEEPSEEK_V41, STEP, SEED, MINICPM, GEMMA, KIMI,
    DEEPSEEK_V3, DEEPSEEK_V31, MISTRAL_LIST, MISTRAL, FUNCTOOLS, PHI, GRANITE, HERMES, INTERNLM, JAMBA, NEMOTRON,
    LFM, OLMO, PYTHONIC, LLAMA, MUSE, INKLING,
)  # fmt: skip

THINK = ThinkTags("<think>", "</think>")
MISTRAL_THINK = ThinkTags("[THINK]", "[/THINK]")
GEMMA_THINK = ThinkTags("<|channel>thought", "<channel|>")
SEED_THINK = ThinkTags("<seed:think>", "</seed:think>")
THINK_TAGS = THINK, MISTRAL_THINK, GEMMA_THINK, SEED_THINK

# As either flag: the description that the model itself gives to transformers' response parser.
OWN_DESCRIPTION = "hf"

# A name may stand for several formats. The template or the tokenizer then says which.
TOOL_FORMATS: dict[str, tuple[Format, ...]] = {
    "deepseek_v3": (DEEPSEEK_V3,),
    "deepseek_v31": (DEEPSEEK_V31,),
    "deepseek_v32": (DEEPSEEK_V32,),
    "deepseek_v4": (DEEPSEEK_V4,),
    "deepseek_v41": (DEEPSEEK_V41,),
    "gemma4": (GEMMA,),
    "glm45": (GLM,),
    "glm47": (GLM,),
    "granite": (GRANITE,),
    "granite4": (HERMES,),
    "hermes": (HERMES,),
    OWN_DESCRIPTION: (),
    "inkling": (INKLING,),
    "internlm": (INTERNLM,),
    "jamba": (JAMBA,),
    "kimi_k2": (KIMI,),
    "lfm2": (LFM,),
    "ling3": (GLM,),
    "llama3_json": (LLAMA,),
    "llama4_json": (LLAMA,),
    "llama4_pythonic": (PYTHONIC,),
    "mimo": (QWEN_XML,),
    "minicpm5": (MINICPM,),
    "minimax_m2": (MINIMAX,),
    "mistral": (MISTRAL, MISTRAL_LIST),
    "muse_glimmer": (MUSE,),
    "nemotron_json": (NEMOTRON,),
    "olmo3": (OLMO,),
    "openai": (HARMONY,),
    "phi4_mini_json": (PHI, FUNCTOOLS),
    "poolside_v1": (GLM,),
    "pythonic": (PYTHONIC,),
    "qwen3_coder": (QWEN_XML,),
    "qwen3_xml": (QWEN_XML,),
    "seed_oss": (SEED,),
    "step3": (STEP,),
    "step3p5": (QWEN_XML,),
}
REASONING_FORMATS: dict[str, ThinkTags | Channels | None] = {
    "deepseek_r1": THINK,
    "deepseek_v3": THINK,
    "deepseek_v4": THINK,
    "deepseek_v41": THINK,
    "gemma4": GEMMA_THINK,
    "glm45": THINK,
    "glm47": THINK,
    OWN_DESCRIPTION: None,
    "inkling": INKLING,
    "kimi_k2": THINK,
    "ling3": THINK,
    "mimo": THINK,
    "minimax_m2": THINK,
    "mistral": MISTRAL_THINK,
    "muse_glimmer": MUSE,
    "nemotron_v3": THINK,
    "olmo3": THINK,
    "openai_gptoss": HARMONY,
    "poolside_v1": THINK,
    "qwen3": THINK,
    "seed_oss": SEED_THINK,
    "step3": THINK,
    "step3p5": THINK,
}
