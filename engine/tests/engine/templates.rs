//! Chat templates render as in transformers. Each text that `renders` expects is what transformers 5.19.0 gives.

use kvfabric_engine::{Checkpoint, Message, Result, Tokenizer};
use serde_json::json;

use crate::support::{Editable, refusal};

const SETTINGS: &str = "tokenizer_config.json";

fn model_with(template: &str) -> Editable {
    Editable::of("mistral").set(SETTINGS, "chat_template", json!(template))
}

fn say_hi(model: &Editable) -> Result<String> {
    let checkpoint = Checkpoint::open(model.path()).unwrap();
    Tokenizer::load(&checkpoint).unwrap().render_chat(&[Message::user("Hi")])
}

#[track_caller]
fn renders(template: &str, expected: &str) {
    assert_eq!(say_hi(&model_with(template)).unwrap(), expected);
}

#[track_caller]
fn refuses(template: &str, cause: &str) {
    refusal(say_hi(&model_with(template)), cause);
}

#[test]
fn absent_tools_are_defined_but_not_iterable() {
    renders("{{ tools is defined }} {{ tools is none }} {{ tools is iterable }}", "True True False");
    renders("{{ messages is iterable }} {{ 'a' is iterable }} {{ 1 is iterable }}", "True True False");
}

#[test]
fn a_loop_over_none_is_refused() {
    refuses("{% for tool in tools %}{% endfor %}", "none is not iterable");
    refuses("\n\n{% for x in documents if x %}{% endfor %}", "template:3");
}

#[test]
fn every_other_form_of_loop_runs() {
    renders("{% for x in missing %}a{% else %}b{% endfor %}", "b");
    renders("{% for x in tools or [1, 2] if x in [2] %}{{ x }}{% endfor %}", "2");
    renders("{% for x in ([1] if tools else [2]) -%} é{{ x }} {%- endfor %}", "é2");
    renders("{% for x in [1, [2]] recursive %}{{ loop(x) if x is iterable else x }}{% endfor %}", "12");
    renders("{%for x in[0,1]if x%}{{x}}{%endfor%}", "1");
}

#[test]
fn whatever_has_a_length_and_items_is_a_sequence() {
    renders("{{ 'a' is sequence }} {{ {} is sequence }} {{ (messages + messages) is sequence }}", "True True True");
    renders("{{ none is sequence }} {{ 1 is sequence }}", "False False");
}

#[test]
fn strftime_now_gives_the_local_date() {
    let today = || jiff::Zoned::now().date().to_string();
    let before = today();
    let rendered = say_hi(&model_with("{{ strftime_now('%Y-%m-%d') }}")).unwrap();
    // Midnight may pass during the test.
    assert!([before, today()].contains(&rendered), "{rendered}");
}

#[test]
fn strftime_now_has_microseconds_and_no_time_zone() {
    renders("{{ strftime_now('%f')|length }} {{ strftime_now('[%z%Z] %%z 年') }}", "6 [] %z 年");
}

#[test]
fn a_generation_block_prints_its_body_in_a_scope_of_its_own() {
    renders("a {%- generation -%} {% set x = 1 %}{{ x }}{% endgeneration %}\n[{{ x }}]", "a1[]");
}

#[test]
fn text_that_only_looks_like_a_tag_stays_as_it_is() {
    renders("{{ '{% generation %}' }}", "{% generation %}");
    renders("{% raw %}{% for a in b %}{% endraw %}{# {% generation %} #}", "{% for a in b %}");
}

#[test]
fn dictionaries_keep_their_order() {
    renders("{{ messages[0]|join(' ') }} {{ {'b': 1, 'a': 2} }}", "role content {'b': 1, 'a': 2}");
}

#[test]
fn tojson_writes_what_python_writes() {
    renders("{{ messages|tojson }}", r#"[{"role": "user", "content": "Hi"}]"#);
    renders(r#"{{ "<é> & 'a'\n"|tojson }}"#, r#""<é> & 'a'\n""#);
    renders("{{ {1: [none, true, 2.0, 1e16, 0.00001]}|tojson }}", r#"{"1": [null, true, 2.0, 1e+16, 1e-05]}"#);
    refuses("{{ missing|tojson }}", "cannot be written as JSON");
}

#[test]
fn tojson_takes_the_options_of_transformers() {
    renders("{{ 'é🌍'|tojson(ensure_ascii=True) }} {{ 'é'|tojson(true) }}", r#""\u00e9\ud83c\udf0d" "\u00e9""#);
    renders("{{ {'b': 1, 'a': 2}|tojson(separators=(',', ':'), sort_keys=True) }}", r#"{"a":2,"b":1}"#);
    renders("{{ [[1], {}]|tojson(indent=2, ensure_ascii=False) }}", "[\n  [\n    1\n  ],\n  {}\n]");
    refuses("{{ 1|tojson(colour=True) }}", "colour");
}

#[test]
fn white_space_is_what_python_takes_for_it() {
    renders(r#"{% set s = '\x1c a\x1fb\u00a0' %}{{ s|trim }}|{{ s.strip() }}"#, "a\x1fb|a\x1fb");
    renders(r#"{{ '\x1ca\x1d'.lstrip() }}|{{ '\x1ca\x1d'.rstrip() }}"#, "a\x1d|\x1ca");
    renders(r#"{{ ' a\x1eb '.split() }} {{ 'xay '|trim('xy ') }} {{ 'x a'.strip('x') }}"#, "['a', 'b'] a  a");
}

#[test]
fn strings_are_split_and_cut_from_either_end() {
    renders("{{ 'a, b, c'.split(', ', maxsplit=1) }} {{ 'a, b, c'.rsplit(', ', 1) }}", "['a', 'b, c'] ['a, b', 'c']");
    renders("{{ ' a  b c '.split(none, 1) }} {{ ' a  b c '.rsplit(none, 1) }}", "['a', 'b c '] [' a  b', 'c']");
    renders("{{ 'aab'.removeprefix('a') }} {{ 'abb'.removesuffix('b') }} {{ 'a'.removesuffix('b') }}", "ab ab a");
    refuses("{{ 'a'.split('') }}", "separator is empty");
}

#[test]
fn extra_special_tokens_are_variables() {
    let model = model_with("{{ picture }}").set(SETTINGS, "extra_special_tokens", json!({"picture": "<|turn|>"}));
    assert_eq!(say_hi(&model).unwrap(), "<|turn|>");
}

#[test]
fn only_an_old_checkpoint_takes_special_tokens_from_their_own_file() {
    let old = model_with("{{ bos_token }}");
    let tokens = json!({"bos_token": {"content": "<|turn|>"}});
    std::fs::write(old.path().join("special_tokens_map.json"), tokens.to_string()).unwrap();
    assert_eq!(say_hi(&old).unwrap(), "<|turn|>");

    let new = old.set(SETTINGS, "added_tokens_decoder", json!({}));
    assert_eq!(say_hi(&new).unwrap(), "<|start|>");
}

#[test]
fn a_malformed_or_endless_template_is_refused() {
    refuses("{% for x in %}", "syntax error");
    refuses("{% for x in ) %}", "syntax error");
    refuses("{% generation %}", "syntax error");
    refuses("{{ [1]|tojson(indent=10 ** 15) }}", "at most 1000 spaces");
    refuses("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion");
}

#[test]
fn a_namespace_stores_any_ordinary_value() {
    renders("{% set ns = namespace() %}{% set ns.a = 1 if tools else 2 -%} {{ ns.a }}", "2");
    renders("{% set ns = namespace() %}{% set ns.a = messages|map(attribute='role') %}{{ ns.a|join }}", "user");
    renders("{% set ns = namespace() %}{% set ns.a = namespace(b=1) %}{{ ns.a.b }}", "1");
    renders("{% set ns = namespace() %}{% set ns.a|indent(first=true) %}x{% endset %}{{ ns.a }}", "    x");
    renders("{% set ns = namespace() %}{% set ns.a = missing %}{{ ns.a is defined }}", "False");
}

#[test]
fn a_value_that_would_overflow_the_stack_is_refused() {
    refuses("{% set ns = namespace() %}{% set ns.a = {'b': [ns]} %}{{ ns }}", "cannot contain itself");
    refuses("{% set ns = namespace() %}{% set x, ns.a = 1, ns %}{{ ns }}", "cannot contain itself");
    refuses("{% set ns = namespace() %}{% for _ in range(50000) %}{% set ns.a = [ns.a] %}{% endfor %}", "too deeply");
}
