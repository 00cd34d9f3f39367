//! Changes to a template's text, for what minijinja cannot be configured to do.
//!
//! minijinja's own lexer finds the tags, so strings, comments and raw blocks stay as they are. No line moves, so
//! errors name the lines of the model's file.

use std::ops::Range;

use minijinja::Error;
use minijinja::machinery::{Span, Token, tokenize};
use minijinja::syntax::SyntaxConfig;

/// The filter through which every loop gets its items. It refuses `none`, as Python does.
pub(super) const LOOP_FILTER: &str = "require_iterable";
/// The filter through which a value enters a namespace. It refuses one whose nesting would overflow the stack.
pub(super) const STORE_FILTER: &str = "require_storable";

/// Replaces a range of the source's bytes.
struct Edit {
    range: Range<usize>,
    text: String,
}

impl Edit {
    fn replace(span: Span, text: &str) -> Self {
        Self { range: span.start_offset as usize..span.end_offset as usize, text: text.into() }
    }

    fn insert(offset: u32, text: &str) -> Self {
        Self { range: offset as usize..offset as usize, text: text.into() }
    }
}

pub(super) fn for_minijinja(source: &str, syntax: &SyntaxConfig) -> Result<String, Error> {
    // Jinja reads every kind of line end as a line feed.
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let tokens: Vec<_> = tokenize(&source, false, syntax.clone()).collect::<Result<_, _>>()?;
    let mut rewritten = String::with_capacity(source.len());
    let mut copied = 0;
    for edit in statements(&tokens).flat_map(edits_of) {
        rewritten.push_str(&source[copied..edit.range.start]);
        rewritten.push_str(&edit.text);
        copied = edit.range.end;
    }
    rewritten.push_str(&source[copied..]);
    Ok(rewritten)
}

/// The tokens between each `{%` and its `%}`.
fn statements<'a>(tokens: &'a [(Token<'a>, Span)]) -> impl Iterator<Item = &'a [(Token<'a>, Span)]> {
    let from_each_start = tokens.split(|(token, _)| matches!(token, Token::BlockStart)).skip(1);
    from_each_start.filter_map(|rest| rest.split(|(token, _)| matches!(token, Token::BlockEnd)).next())
}

fn edits_of(statement: &[(Token, Span)]) -> Vec<Edit> {
    match statement {
        // transformers' own tag marks the assistant's text for training. It prints its body, in a scope of its own.
        [(Token::Ident("generation"), span)] => vec![Edit::replace(*span, "with")],
        [(Token::Ident("endgeneration"), span)] => vec![Edit::replace(*span, "endwith")],
        [(Token::Ident("for"), _), head @ ..] => pass_through(loop_items(head), LOOP_FILTER),
        [(Token::Ident("set"), _), assignment @ ..] => guard_namespaces(assignment),
        _ => Vec::new(),
    }
}

/// Passes the value of `a.x = value` or `a.x, b.y = value` through [`STORE_FILTER`], once for each namespace.
fn guard_namespaces(assignment: &[(Token, Span)]) -> Vec<Edit> {
    let mut sides = assignment.splitn(2, |(token, _)| matches!(token, Token::Assign));
    let (Some(targets), Some(value)) = (sides.next(), sides.next()) else { return Vec::new() };
    let mut filters = Vec::new();
    for pair in targets.windows(2) {
        match pair {
            [(Token::Ident(namespace), _), (Token::Dot, _)] => filters.push(format!("{STORE_FILTER}({namespace})")),
            // In `set a.x | indent(width=2)`, the value is a block of text, and the `=` belongs to the filter.
            [_, (Token::Pipe, _)] => return Vec::new(),
            _ => {}
        }
    }
    if filters.is_empty() { Vec::new() } else { pass_through(value, &filters.join("|")) }
}

/// Turns `expression` into `(expression)|filter`. A missing expression is left for the parser to report.
fn pass_through(expression: &[(Token, Span)], filter: &str) -> Vec<Edit> {
    let (Some((_, first)), Some((_, last))) = (expression.first(), expression.last()) else { return Vec::new() };
    vec![Edit::insert(first.start_offset, "("), Edit::insert(last.end_offset, &format!(")|{filter} "))]
}

/// The tokens after a loop's `in`, and before its `if` or `recursive`.
fn loop_items<'a>(head: &'a [(Token<'a>, Span)]) -> &'a [(Token<'a>, Span)] {
    let Some(keyword) = head.iter().position(|(token, _)| matches!(token, Token::Ident("in"))) else { return &[] };
    let tokens = &head[keyword + 1..];
    let mut open_brackets = 0;
    for (index, (token, _)) in tokens.iter().enumerate() {
        match token {
            Token::ParenOpen | Token::BracketOpen | Token::BraceOpen => open_brackets += 1,
            Token::ParenClose | Token::BracketClose | Token::BraceClose => open_brackets -= 1,
            Token::Ident("if" | "recursive") if open_brackets == 0 => return &tokens[..index],
            _ => {}
        }
    }
    tokens
}
