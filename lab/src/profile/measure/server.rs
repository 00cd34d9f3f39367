//! What a vLLM or SGLang server says of itself, whatever its connector.

use std::time::Duration;

use http_body_util::{BodyExt, Limited};
use serde_json::Value;
use tokio::time::timeout;

use super::metrics::Metrics;
use crate::{
    cluster::client::Client,
    failure::{Failure, Result},
    model::KvDtype,
};

pub(super) const ANSWER_WITHIN: Duration = Duration::from_secs(10);
const MAX_PAGE_BYTES: usize = 16 << 20;
const VLLM_CACHE: &str = "vllm:cache_config_info";

pub(super) struct Description {
    pub(super) stack: &'static str,
    /// A hub id, or a path on the server's host.
    pub(super) model: Option<String>,
    /// The data-parallel copies of the model behind its address. The fields below are of one.
    pub(super) replicas: usize,
    pub(super) pool_tokens: usize,
    /// vLLM counts its pool in requests of this length, which matters with windows or recurrent states.
    pub(super) counted_in_length: Option<usize>,
    /// In the server's own word. None if it leaves that to the checkpoint.
    pub(super) kv_format: Option<String>,
    pub(super) chunk_tokens: Option<usize>,
    pub(super) gpus: Option<usize>,
}

/// None if it is neither, such as a router.
pub(super) async fn describe(server: &Client) -> Option<Description> {
    match sglang(&get(server, "/server_info").await) {
        Some(description) => Some(description),
        None => vllm(&metrics(std::slice::from_ref(server)).await, &get(server, "/v1/models").await),
    }
}

/// A server that has none adds nothing.
pub(super) async fn metrics(servers: &[Client]) -> Metrics {
    let mut all = Metrics::default();
    for server in servers {
        let page = async {
            let body = server.call("/metrics", None).await.ok()?.into_body();
            Limited::new(body, MAX_PAGE_BYTES).collect().await.ok()
        };
        if let Ok(Some(page)) = timeout(ANSWER_WITHIN, page).await {
            all.0 += &String::from_utf8_lossy(&page.to_bytes());
            all.0 += "\n";
        }
    }
    all
}

/// Null if there is no such document.
async fn get(server: &Client, path: &str) -> Value {
    timeout(ANSWER_WITHIN, server.get(path)).await.ok().and_then(|answer| answer.ok()).unwrap_or_default()
}

fn sglang(info: &Value) -> Option<Description> {
    let count = |name: &str| info[name].as_u64().map(|count| count as usize);
    let dtype = |name: &str| chosen(info[name].as_str());
    Some(Description {
        stack: "sglang",
        model: info["model_path"].as_str().map(String::from),
        replicas: count("dp_size").unwrap_or(1).max(1),
        // Each group of data-parallel attention has a pool of this size.
        pool_tokens: count("max_total_num_tokens")?.saturating_mul(count("attn_dp_size").unwrap_or(1)),
        counted_in_length: None,
        kv_format: dtype("kv_cache_dtype").or(dtype("dtype")),
        chunk_tokens: count("chunked_prefill_size").or(count("max_prefill_tokens")),
        gpus: count("tp_size").map(|tp| tp.saturating_mul(count("pp_size").unwrap_or(1))),
    })
}

fn vllm(metrics: &Metrics, models: &Value) -> Option<Description> {
    let count = |label: &str| metrics.label(VLLM_CACHE, label)?.parse::<usize>().ok();
    let by_requests = count("kv_cache_size_tokens");
    let longest = models["data"][0]["max_model_len"].as_u64().filter(|&length| length > 0);
    let by_blocks = || count("num_gpu_blocks")?.checked_mul(count("block_size")?);
    Some(Description {
        stack: "vllm",
        model: models["data"][0]["root"].as_str().map(String::from),
        replicas: metrics.count(VLLM_CACHE),
        pool_tokens: by_requests.or_else(by_blocks)?,
        counted_in_length: by_requests.and(longest).map(|length| length as usize),
        kv_format: chosen(metrics.label(VLLM_CACHE, "cache_dtype")),
        chunk_tokens: None,
        gpus: None,
    })
}

fn chosen(format: Option<&str>) -> Option<String> {
    format.filter(|&format| format != "auto").map(String::from)
}

impl Description {
    pub(super) fn kv_dtype(&self) -> Result<Option<KvDtype>> {
        let Some(format) = self.kv_format.as_deref() else { return Ok(None) };
        let starts_with = |starts: &[&str]| starts.iter().any(|start| format.starts_with(start));
        match format {
            "float" | "float32" => Ok(Some(KvDtype::F32)),
            "half" | "float16" | "bfloat16" | "bf16" => Ok(Some(KvDtype::Bf16)),
            _ if starts_with(&["fp8", "mxfp8", "int8"]) => Ok(Some(KvDtype::Fp8)),
            _ if starts_with(&["fp4", "nvfp4", "int4"]) => Ok(Some(KvDtype::Fp4)),
            _ => Err(Failure::input(format!(
                "the server keeps its KV as {format:.40}, whose size is not known; give the nearest --kv-dtype"
            ))),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn both_stacks_say_their_model_pool_and_kv_format() {
        let page = r#"vllm:cache_config_info{block_size="16",cache_dtype="fp8_e4m3",hash_block_size="4",kv_cache_size_tokens="None",num_gpu_blocks="100"} 1.0"#;
        let found = vllm(&Metrics(page.into()), &json!({ "data": [{ "id": "alias", "root": "a/b" }] })).unwrap();
        assert_eq!(found.kv_dtype().unwrap(), Some(KvDtype::Fp8));
        assert_eq!((found.model.unwrap(), found.pool_tokens), ("a/b".into(), 1600));

        let info = json!({
            "model_path": "a/b", "max_total_num_tokens": 4096, "kv_cache_dtype": "auto", "dtype": "float32",
            "chunked_prefill_size": -1, "max_prefill_tokens": 16_384, "tp_size": 4, "pp_size": 2,
        });
        let found = sglang(&info).unwrap();
        assert_eq!(found.kv_dtype().unwrap(), Some(KvDtype::F32));
        assert_eq!((found.model.unwrap(), found.pool_tokens), ("a/b".into(), 4096));
        assert_eq!((found.chunk_tokens, found.gpus), (Some(16_384), Some(8)));
        assert!(sglang(&Value::Null).is_none() && vllm(&Metrics::default(), &Value::Null).is_none());
    }

    #[test]
    fn data_parallel_ranks_are_counted() {
        let found = sglang(&json!({ "max_total_num_tokens": 100, "attn_dp_size": 8, "dp_size": 2 })).unwrap();
        assert_eq!((found.pool_tokens, found.replicas), (800, 2));

        let engine = |number| format!("{VLLM_CACHE}{{engine=\"{number}\",kv_cache_size_tokens=\"100\"}} 1\n");
        let found = vllm(&Metrics(engine(0) + &engine(1)), &json!({ "data": [{ "max_model_len": 50 }] })).unwrap();
        assert_eq!((found.pool_tokens, found.replicas, found.counted_in_length), (100, 2, Some(50)));
    }

    #[test]
    fn a_kv_format_of_unknown_size_is_refused_by_name() {
        let read = |format| sglang(&json!({ "max_total_num_tokens": 1, "kv_cache_dtype": format })).unwrap().kv_dtype();
        assert_eq!(read("nvfp4").unwrap(), Some(KvDtype::Fp4));
        assert_eq!(read("auto").unwrap(), None);
        assert!(read("octave_k3v4").unwrap_err().message.contains("octave_k3v4"));
    }
}
