"""Small chat templates that behave as those of well-known model families do, and a tokenizer for them."""

import tokenizers
import transformers

# As Qwen's: tools in the system turn, calls in tags, results in a user's turn, and reasoning only since the last
# question. The last answer gets empty reasoning if it has none, and arguments that are a text are printed as they are.
QWEN = r"""
{%- set asked = namespace(last=-1) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set asked.last = loop.index0 %}{% endif %}{% endfor %}
{%- if tools or messages[0].role == 'system' %}
    {{- '<open>system\n' + (messages[0].content if messages[0].role == 'system' else '') }}
    {%- for tool in tools or [] %}{{ '\nTool: ' + tool | tojson }}{% endfor %}
    {{- '<close>\n' }}
{%- endif %}
{%- for m in messages %}
    {%- if m.role == 'user' %}{{ '<open>user\n' + m.content + '<close>\n' }}
    {%- elif m.role == 'tool' %}{{ '<open>user\n<result>' + m.content + '</result><close>\n' }}
    {%- elif m.role == 'assistant' %}
        {%- set said = (m.content or '').split('</think>') %}
        {%- set inline = said[0].split('<think>')[-1] if said | length > 1 else '' %}
        {%- set thought = (m.reasoning_content or inline).strip() %}
        {{- '<open>assistant\n' }}
        {%- if loop.index0 > asked.last and (thought or loop.last) %}
            {{- '<think>\n' + thought + '\n</think>\n\n' }}
        {%- endif %}
        {{- said[-1].lstrip('\n') }}
        {%- for call in m.tool_calls or [] %}
            {%- set given = call.function.arguments %}
            {{- '<tool_call>' + call.function.name + ' ' + (given if given is string else given | tojson) }}
            {{- '</tool_call>' }}
        {%- endfor %}
        {{- '<close>\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<open>assistant\n' + ('<think>\n\n</think>\n\n' if enable_thinking is false else '') }}
{%- endif %}"""

# As Llama's: a start token, a date, trimmed content, results and arguments through tojson, and one call in a turn,
# in place of its content and with an end marker of its own. It knows no reasoning.
LLAMA = r"""
{{- bos_token + '<open>system\nDay: ' + strftime_now('%Y') }}
{%- for tool in tools or [] %}{{ '\n' + tool | tojson(indent=2) }}{% endfor %}
{{- '\n' + (messages[0].content | trim if messages[0].role == 'system' else '') + '<close>' }}
{%- for m in messages if m.role != 'system' %}
    {%- if 'tool_calls' in m %}
        {%- if m.tool_calls | length > 1 %}{{ raise_exception('one call at a time') }}{% endif %}
        {%- set call = m.tool_calls[0].function %}
        {{- '<open>assistant\n{"name": "' + call.name + '", "parameters": ' + call.arguments | tojson + '}<wait>' }}
    {%- elif m.role == 'tool' %}{{ '<open>ipython\n' + m.content | tojson + '<close>' }}
    {%- else %}{{ '<open>' + m.role + '\n' + m.content | trim + '<close>' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<open>assistant\n' }}{% endif %}"""

# As GLM's: nothing ends a turn but the next role's marker.
GLM = r"""
{%- for m in messages %}
    {{- '<|' + m.role + '|>\n' + m.content }}
    {%- for call in m.tool_calls or [] %}{{ call.function.name + call.function.arguments | tojson }}{% endfor %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|assistant|>' }}{% endif %}"""

# As SmolLM2's: it knows roles and content, and nothing else.
PLAIN = r"""
{%- for m in messages %}{{ '<open>' + m.role + '\n' + m.content + '<close>\n' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<open>assistant\n' }}{% endif %}"""

MARKERS = ["<s>", "</s>", "<open>", "<close>", "<wait>", "<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"]


def save_model(folder, template, starts=False):
    """A very small decoder whose tokens are bytes and markers. Its tokenizer adds `starts` start tokens, up to two."""
    pieces = [*MARKERS, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({piece: number for number, piece in enumerate(pieces)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(MARKERS)
    if starts:
        added = [("<s>", 0), ("<open>", 2)][:starts]
        single = " ".join([*dict(added), "$A"])
        inner.post_processor = tokenizers.processors.TemplateProcessing(single, special_tokens=added)
    options = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **options).save_pretrained(folder)
    sizes = {"vocab_size": len(pieces), "n_positions": 4096, "n_embd": 32, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=1, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder
