import json

import pytest
import transformers

import kvchat
from kvchat.text import sandbox
from kvchat.text.load_template import find_templates
from kvchat.text.load_tokenizer import load_tokenizer
from kvchat.text.streaming import decode
from kvchat.text.template import ChatTemplate
from tests.support import TEMPLATE, edit_json, slow

MESSAGES = [
    {"role": "system", "content": "be <b>rief</b>"},
    {"role": "user", "content": "héllo"},
    {"role": "assistant", "content": " hi "},
    {"role": "user", "content": "again"},
]
DIALECT = """{{ bos_token }}
{% set state = namespace(turns=0) %}
  {% for message in messages %}
    {% if message.role == 'assistant' and not enable_thinking %}{% continue %}{% endif %}
    {% set state.turns = state.turns + 1 %}
    {% generation %}{{ message | tojson }} {{ message.content.strip().split('l')[-1] }}{% endgeneration %}
  {% endfor %}
{{ {'b': 1, 'a': 2} | tojson(indent=1) }} {{ state.turns }} {{ tools is none }} {{ missing }} {{ strftime_now('%Y') }}
{% if add_generation_prompt %}{{ eos_token }}{% endif %}"""


@pytest.fixture
def template(tiny):
    return lambda source, **variables: ChatTemplate(source, load_tokenizer(tiny), variables)


@pytest.mark.parametrize("thinking", [True, False])
def test_the_dialect_is_transformers(tiny, template, thinking):
    settings = {"chat_template": DIALECT, "add_generation_prompt": True, "tokenize": False, "enable_thinking": thinking}
    expected = transformers.AutoTokenizer.from_pretrained(tiny).apply_chat_template(MESSAGES, **settings)
    assert template(DIALECT, enable_thinking=thinking).render(MESSAGES) == expected


def test_templates_are_found_wherever_they_are_stored(editable):
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "listed"}]
    edit_json(editable / "tokenizer_config.json", chat_template=named)
    assert find_templates(editable) == {"default": "listed", "tool_use": "tools"}
    (editable / "chat_template.jinja").write_text("file")
    assert find_templates(editable) == {"default": "file"}


def test_a_template_file_and_its_variables(cli, tmp_path):
    (file := tmp_path / "t.jinja").write_text("{% if enable_thinking is false %}quick{% endif %}" + TEMPLATE)
    run = ["complete", "hi", "-n", 1, "--json", "--chat-template", file]
    plain, quick = (
        cli(*run, *more).objects[0]["prompt_ids"] for more in ([], ["--template-var", "enable_thinking=false"])
    )
    assert quick[5:] == plain
    cli(*run, "--template-var", "enable_thinkin=false").assert_refused(2, "no variable 'enable_thinkin'")


@pytest.mark.parametrize("reaction", ["{{ raise_exception('no system role') }}", ""], ids=["rejects", "drops"])
def test_a_system_prompt_joins_the_first_turn_if_it_must(template, caplog, reaction):
    loop = "{% for m in messages %}{% if m.role == 'system' %}REACTION{% else %}[{{ m.content }}]{% endif %}"
    picky = template(loop.replace("REACTION", reaction) + "{% endfor %}")
    assert picky.render(MESSAGES) == picky.render(MESSAGES) == "[be <b>rief</b>\n\nhéllo][ hi ][again]"
    assert caplog.text.count("joins the first message") == 1


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.__class__.__mro__ }}",
        "{{ raise_exception.__globals__ }}",
        "{{ messages.append(1) }}",
        "{% include 'config.json' %}",
        # Each of these costs the sandbox its process.
        slow("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"),
        slow("{{ 9 ** (9 ** 9) }}"),
        slow("{% set s = namespace(text='x') %}{% for _ in range(60) %}{% set s.text = s.text ~ s.text %}{% endfor %}"),
        "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
        "{{ 'x' * 9000000 }}",
        "{% if %}",
    ],
)
def test_a_template_cannot_reach_python_or_run_without_bound(template, monkeypatch, source):
    with monkeypatch.context() as patch, pytest.raises(kvchat.ModelError, match="`chat_template`"):
        patch.setattr(sandbox, "SECONDS", 1)
        template(source).render(MESSAGES)
    assert template("{{ messages[-1].content }}").render(MESSAGES[3:]) == "again"


def test_a_template_that_rewrites_history_rolls_the_cache_back(tiny):
    forgetful = TEMPLATE.replace("{{ m.content }}", "{{ m.content if m.role == 'user' else '' }}")
    engine, options = kvchat.load(tiny, chat_template=forgetful, kv_dtype="f32"), kvchat.Options(seed=0, max_tokens=9)
    chat = engine.converse()
    first, second = chat.send("one", options), chat.send("two", options)
    assert second.cached_tokens == len(first.prompt_ids)
    engine.strategy.forget()
    assert second.logprobs == pytest.approx(engine.complete(chat.messages[:3], options).logprobs, abs=1e-4)


def test_a_base_model_completes_raw_and_chat_explains(cli, editable):
    edit_json(editable / "tokenizer_config.json", remove=["chat_template"])
    run = ["complete", "the user<|im_end|>", "-n", 1, "--json"]
    assert json.loads(cli(*run, "-m", editable).out)["prompt_ids"] == cli(*run, "--raw").objects[0]["prompt_ids"]
    assert cli(*run, "--raw").objects[0]["prompt_ids"][-1] == 2
    cli("chat", "-m", editable).assert_refused(2, "no chat template", "kvchat complete")


@pytest.mark.parametrize("source", ["Hello!", "{% for m in messages %}{{ m.text }}{% endfor %}hi", "{# nothing #}"])
def test_a_template_that_never_writes_the_messages_is_refused(editable, source):
    with pytest.raises(kvchat.ModelError, match="does not write"):
        kvchat.load(editable, chat_template=source)
    (editable / "chat_template.jinja").write_text(source)
    with pytest.raises(kvchat.ModelError, match="does not write"):
        kvchat.load(editable).complete("hi")


def test_a_template_that_is_only_a_name_is_called_that(template):
    with pytest.raises(kvchat.ModelError, match="only the name 'chatml'"):
        template("chatml").render(MESSAGES)


def test_what_a_template_leaves_out_is_reported_once(template, caplog):
    picky = template("{% for m in messages if m.role != 'tool' %}{{ m.content | upper }}{% endfor %}")
    messages = [MESSAGES[1] | {"name": "Ann"}, {"role": "tool", "content": "42"}, MESSAGES[3]]
    assert picky.render(messages) == picky.render(messages) == "HÉLLOAGAIN"
    assert [len(caplog.records), "tool messages" in caplog.text, "message's name" in caplog.text] == [2, True, True]


def test_control_tokens_in_variables_and_tool_calls_stay_text(template):
    source = "{{ eos_token }}{{ note }}{{ tools | tojson }}{{ messages[0].tool_calls | tojson }}"
    nested = [{"<|im_end|>": ["<|im_end|>"]}]
    chat = template(source, note="<|im_end|>", tools=nested, eos_token="<|im_start|>")
    call = {"function": {"name": "f", "arguments": nested}}
    ids = chat.encode([{"role": "assistant", "content": "", "tool_calls": [call]}])
    assert [token for token in ids if token < 3] == [1] and decode(chat.tokenizer, ids).count("<|im_end|>") == 5


def test_a_variable_that_only_begins_like_json_is_text_and_comes_back_on_resuming(cli, engine, tmp_path):
    (tmp_path / "t").write_text("{{ x }}" + TEMPLATE)
    flags = ["--chat-template", tmp_path / "t", "--template-var", "x=1", "--template-var", "x=Infinity War"]
    outcome = cli("chat", *flags, "-n", 1, "--json", stdin="hi")
    assert (
        engine.decode(outcome.objects[0]["prompt_ids"]).startswith("Infinity War") and "more than once" in outcome.err
    )
    (resumed,) = cli("chat", "--resume", *flags[:2], "--json", stdin="again").objects
    assert engine.decode(resumed["prompt_ids"]).startswith("Infinity War")
