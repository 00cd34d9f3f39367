use std::io::Write;

use niffler::{Level, compression::Format as Compression};
use serde_json::json;

use super::*;
use crate::workload::item::Passage;

const BURST_GPT: &str = "Timestamp,Request tokens,Response tokens,Log Type\n";

fn read_with(bytes: &[u8], first: Option<usize>, overrides: Overrides) -> Result<Vec<Item>, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    read(file.path(), first, overrides).map_err(|failure| failure.message.replace(file.path().to_str().unwrap(), "F"))
}

fn items(text: &str) -> Vec<Item> {
    read_with(text.as_bytes(), None, Overrides::default()).unwrap()
}

fn read_text(text: impl AsRef<[u8]>) -> Result<Vec<(f64, usize, usize)>, String> {
    let items = read_with(text.as_ref(), None, Overrides::default())?;
    Ok(items.iter().map(|item| (item.at, item.prompt, item.output)).collect())
}

fn refusal(text: impl AsRef<[u8]>) -> String {
    read_text(text).unwrap_err()
}

fn compressed(text: &str, compression: Compression) -> Vec<u8> {
    let mut bytes = Vec::new();
    niffler::get_writer(Box::new(&mut bytes), compression, Level::One).unwrap().write_all(text.as_bytes()).unwrap();
    bytes
}

#[test]
fn every_format_reads_alike_however_it_was_saved() {
    for text in [
        "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 23:59:59.5000000,1200,7\n2023-11-17 00:00:01.0000000,30,9",
        "\u{feff}My trace;;\r\n\r\ntimestamp;CONTEXTTOKENS;Generated tokens\r\n2023-11-17T01:00:01+01:00;30;9,0\r\n;;\r\n2023/11/16 23:59:59.5;1.200;7\r\n",
        "Timestamp,Model,Request tokens,Response tokens,Total tokens\n5,\"a, b\",\"1,200\",7,1207\n6,x,4,0,4\n6.5,x, 30 ,9.0,39,\n",
        "sep=;\nResponse tokens;Request tokens;Timestamp\n7;1 200;5\n9;30;6,5\n",
        "{\"timestamp\": 1500, \"input_length\": 30, \"output_length\": 9}\n\n{\"Timestamp\": 0, \"input_length\": \"1200\", \"output_length\": 7, \"hash_ids\": [1, 2, 3]}\n",
        "[{\"timestamp\": 0, \"input_length\": 1200, \"output_length\": 7},\n {\"timestamp\": 1500, \"input_length\": 30, \"output_length\": 9}]",
    ] {
        assert_eq!(read_text(text), Ok(vec![(0.0, 1200, 7), (1.5, 30, 9)]), "{text}");
    }
}

#[test]
fn what_is_ambiguous_or_wrong_names_its_line() {
    let (azure, burst) =
        ("Title\nTIMESTAMP,ContextTokens,GeneratedTokens\n\n", "Timestamp;Request tokens;Response tokens\n1;2;3\n");
    for (text, told) in [
        (format!("{azure}01/02/2024 10:00,1,1\n"), "line 4 of F: the time \"01/02/2024 10:00\" is no time"),
        (format!("{azure}2024-01-02 10:00,1,200,1"), "line 4 of F: it has more than the header's 3 fields"),
        (format!("{burst}1,500;2;3\n"), "line 3 of F: the time \"1,500\" may have a decimal comma"),
        (format!("{burst}2;1.000;3\n"), "line 3 of F: the prompt's length \"1.000\" is either"),
        (format!("{burst}2;1;-3\n"), "line 3 of F: the answer's length \"-3\" is no token count"),
        (
            "{\"timestamp\": 0, \"input_length\": 1, \"output_length\": 1}\n{\"timestamp\": 0}".into(),
            "line 2 of F: it lacks",
        ),
        ("\n{\"timestamp\": 0,".into(), "line 2 of F: it is not valid JSON"),
        ("a,b\n1,2".into(), "line 1 of F: no known header"),
        (azure.into(), "F has 0 requests"),
    ] {
        let said = read_text(&text).unwrap_err();
        assert!(said.starts_with(told), "{said}");
    }
}

#[test]
fn block_hashes_and_sessions_become_shared_passages() {
    let blocks = items(r#"{"timestamp": 0, "input_length": 600, "output_length": 1, "hash_ids": [4.0, "9"]}"#);
    assert_eq!(blocks[0].shared, [4, 9].map(|name| Passage { name, tokens: 512 }));
    let turns = items("Timestamp,Session ID,Request tokens,Response tokens\n1,a,32,1\n2,a,64,1\n3,b,64,1\n4,,64,1");
    let pages = Vec::from_iter(turns.iter().map(|item| item.shared_pages(16)));
    assert!(pages[1].starts_with(&pages[0]) && pages[0].len() == 2 && pages[2][0] != pages[1][0]);
    assert!(pages[3].is_empty());
}

/// Two prompts, 2 units of time apart, that differ in only the second of their four blocks.
fn blocks_of_16(with_chats: bool) -> String {
    let line = |time: f64, ids: [u32; 4]| {
        let mut row = json!({ "timestamp": time, "input_length": 60, "output_length": 1, "hash_ids": ids });
        if with_chats {
            row["parent_chat_id"] = json!(-1);
        }
        format!("{row}\n")
    };
    line(0.25, [7, 1, 2, 3]) + &line(2.25, [7, 4, 2, 3])
}

fn gap_and_shared_tokens(items: &[Item]) -> (f64, usize) {
    let pairs = items[0].contents(0, 1).zip(items[1].contents(0, 2));
    (items[1].at, pairs.take_while(|(a, b)| a == b).count())
}

#[test]
fn qwen_bailian_has_seconds_and_blocks_of_16_that_match_only_after_an_equal_prefix() {
    let items = items(&blocks_of_16(true));
    assert_eq!(gap_and_shared_tokens(&items), (2.0, 16));
    assert_ne!(items[0].shared[2], items[1].shared[2]);
    let mixed = blocks_of_16(true) + r#"{"timestamp": 9, "input_length": 1, "output_length": 1}"#;
    assert!(refusal(mixed).starts_with("line 3 of F: it has Mooncake's fields, but those before have Qwen-Bailian's"));
}

#[test]
fn more_ids_than_blocks_are_refused_until_the_flags_explain_them() {
    let text = blocks_of_16(false);
    let said = refusal(&text);
    assert!(
        said.starts_with("line 1 of F: 4 hash_ids are too many") && said.contains("--trace-block-tokens"),
        "{said}"
    );
    let overrides = Overrides { block_tokens: Some(16), time_unit: Some(TimeUnit::S) };
    assert_eq!(gap_and_shared_tokens(&read_with(text.as_bytes(), None, overrides).unwrap()), (2.0, 16));
}

#[test]
fn a_quote_that_swallows_rows_is_refused_where_it_opens() {
    let middle = "Timestamp,Model,Request tokens,Response tokens\n";
    for text in [
        format!("{BURST_GPT}1,2,3,a\n\n2,2,3,\"b\n3,2,3,c\n4,2,3,d\n"),
        format!("{BURST_GPT}1,2,3,a\r\r2,2,3,\"b\r3,2,3,\"c\r4,2,3,d"),
        format!("{middle}1,a,2,3\n\n2,\"b,2,3\n3,\"c,2,3\n4,d,2,3\n"),
    ] {
        assert!(refusal(&text).starts_with("line 4 of F: a quote opens here and swallows"), "{text}");
    }
    let endless = format!("{BURST_GPT}1,2,3,\"{}", "words\n".repeat(text::MAX_ROW_BYTES / 5));
    assert!(refusal(endless).starts_with("line 2 of F: no request ends within 16 MiB"));
    assert_eq!(
        read_text(format!("{middle}1,\"two\nlines\",2,3\n2,\"a\"\"b\",4,5")),
        Ok(vec![(0.0, 2, 3), (1.0, 4, 5)])
    );
}

#[test]
fn an_unknown_header_is_told_which_columns_are_wanted() {
    for text in ["My trace\ntime,prompt,answer\n1,2,3\n", r#"{"time": 1, "prompt": 2, "answer": 3}"#] {
        let said = refusal(text);
        let wanted = ["time, prompt, answer", "input_length", "ContextTokens", "Request tokens"];
        assert!(wanted.iter().all(|names| said.contains(names)), "{said}");
    }
    assert!(refusal(b"PK\x03\x04\0\0").contains("is not text"));
    assert!(refusal("").contains("F is empty"));
}

#[test]
fn a_compressed_trace_is_read_whole_or_refused() {
    let start = format!("{BURST_GPT}1,2,3,a\n");
    for compression in [Compression::Gzip, Compression::Bzip, Compression::Lzma, Compression::Zstd] {
        let bytes = compressed(&start, compression);
        assert_eq!(read_text(&bytes), Ok(vec![(0.0, 2, 3)]), "{compression:?}");
        assert!(refusal(&bytes[..bytes.len() - 3]).contains("cannot be read"), "{compression:?}");
        let joined = read_text([bytes, compressed("2,4,5,b\n", compression)].concat());
        assert_eq!(joined, Ok(vec![(0.0, 2, 3), (1.0, 4, 5)]), "{compression:?}");
    }
    let utf16 = Vec::from_iter(format!("\u{feff}{start}").encode_utf16().flat_map(u16::to_le_bytes));
    assert_eq!(read_text(utf16), Ok(vec![(0.0, 2, 3)]));
}

#[test]
fn the_first_requests_are_the_earliest_in_any_order() {
    let rows = String::from_iter((0..100).map(|row| format!("{0},{0},1,a\n", row * 37 % 100)));
    let items = read_with(format!("{BURST_GPT}{rows}").as_bytes(), Some(3), Overrides::default()).unwrap();
    assert_eq!(Vec::from_iter(items.iter().map(|item| (item.at, item.prompt))), [(0.0, 1), (1.0, 2), (2.0, 3)]);
}

#[test]
fn the_rest_of_a_long_trace_is_not_read() {
    let text = format!("{BURST_GPT}1,7,1\n{}no row\n", "2,1,1\n".repeat(earliest::LOOK_AHEAD + 2));
    assert_eq!(read_with(text.as_bytes(), Some(1), Overrides::default()).unwrap()[0].prompt, 7);
}
