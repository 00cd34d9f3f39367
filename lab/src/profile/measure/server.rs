//! What a vLLM or SGLang server says of itself, whatever its connector.

use std::time::Duration;

use http_body_util::{BodyExt, Limited};
use serde_json::Value;
use tokio::time::timeout;

use super::metrics::Metrics;
use crate::{cluster::client::Client, model::KvDtype};

pub(super) const ANSWER_WITHIN: Duration = Duration::from_secs(10);
const MAX_PAGE_BYTES: usize = 16 << 20;
const VLLM_CACHE: &str = "vllm:cache_config_info";

pub(super) struct Description {
    pub(super) stack: &'static str,
    /// A hub id, or a path on the server's host.
    pub(super) model: Option<String>,
    pub(super) pool_tokens: usize,
    pub(super) kv_dtype: Option<KvDtype>,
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
    timeout(ANSWER_WITHIN, server.get(path)).await.ok().and_then(Result::ok).unwrap_or_default()
}

fn sglang(info: &Value) -> Option<Description> {
    let count = |name: &str| info[name].as_u64().map(|count| count as usize);
    let dtype = |name: &str| kv_dtype(info[name].as_str()?);
    Some(Description {
        stack: "sglang",
        model: info["model_path"].as_str().map(String::from),
        pool_tokens: count("max_total_num_tokens")?,
        kv_dtype: dtype("kv_cache_dtype").or(dtype("dtype")),
        chunk_tokens: count("chunked_prefill_size").or(count("max_prefill_tokens")),
        gpus: count("tp_size").map(|tp| tp.saturating_mul(count("pp_size").unwrap_or(1))),
    })
}

fn vllm(metrics: &Metrics, models: &Value) -> Option<Description> {
    let count = |label: &str| metrics.label(VLLM_CACHE, label)?.parse::<usize>().ok();
    let by_blocks = || count("num_gpu_blocks")?.checked_mul(count("block_size")?);
    Some(Description {
        stack: "vllm",
        model: models["data"][0]["root"].as_str().map(String::from),
        pool_tokens: count("kv_cache_size_tokens").or_else(by_blocks)?,
        kv_dtype: metrics.label(VLLM_CACHE, "cache_dtype").and_then(kv_dtype),
        chunk_tokens: None,
        gpus: None,
    })
}

/// None for `auto`.
fn kv_dtype(name: &str) -> Option<KvDtype> {
    match name {
        "float" | "float32" => Some(KvDtype::F32),
        "half" | "float16" | "bfloat16" | "bf16" => Some(KvDtype::Bf16),
        _ => name.starts_with("fp8").then_some(KvDtype::Fp8),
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
        assert_eq!((found.model.unwrap(), found.pool_tokens, found.kv_dtype), ("a/b".into(), 1600, Some(KvDtype::Fp8)));

        let info = json!({
            "model_path": "a/b", "max_total_num_tokens": 4096, "kv_cache_dtype": "auto", "dtype": "float32",
            "chunked_prefill_size": -1, "max_prefill_tokens": 16_384, "tp_size": 4, "pp_size": 2,
        });
        let found = sglang(&info).unwrap();
        assert_eq!((found.model.unwrap(), found.pool_tokens, found.kv_dtype), ("a/b".into(), 4096, Some(KvDtype::F32)));
        assert_eq!((found.chunk_tokens, found.gpus), (Some(16_384), Some(8)));
        assert!(sglang(&Value::Null).is_none() && vllm(&Metrics::default(), &Value::Null).is_none());
    }
}
