//! Reads the field `kvfabric`, which our router adds to an answer.

use serde_json::Value;

use crate::{
    cluster::STAGES,
    results::{Serving, Stack},
};

pub(super) fn serving(account: &Value) -> Serving {
    let stack = match account["stack"].as_str() {
        Some("vLLM") => Some(Stack::Vllm),
        Some("SGLang") => Some(Stack::Sglang),
        _ => None,
    };
    Serving { stack, always_splits: account["policy"] == "split", sends_in_bulk: false }
}

/// In the order of [`STAGES`].
///
/// Before vLLM or SGLang the router cannot time the transfer alone. What it predicted from the link's measured rate
/// and backlog then counts as the transfer, and the rest as the servers' time.
pub(super) fn stages_ms(account: &Value) -> Option<[f64; 8]> {
    let timed = account["stages_ms"].as_object()?;
    let mut stages = STAGES.map(|stage| timed.get(stage).and_then(Value::as_f64).unwrap_or(0.0));
    let [_, _, _, prefill, _, transfer, decode_queue, _] = &mut stages;
    let on_the_link = account["predicted_stages_ms"]["transfer"].as_f64().unwrap_or(0.0).max(0.0);
    match serving(account).stack {
        None => {}
        // The router's `transfer` lasts until the decode server has computed the prompt's last token.
        Some(Stack::Vllm) => {
            let estimate = on_the_link.min(*transfer);
            *decode_queue += *transfer - estimate;
            *transfer = estimate;
        }
        // The router's `prefill` lasts until the KV has landed, so its `transfer` is all the decode server's.
        Some(Stack::Sglang) => {
            *decode_queue += *transfer;
            *transfer = on_the_link.min(*prefill);
            *prefill -= *transfer;
        }
    }
    Some(stages)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn before_another_stack_only_the_links_time_counts_as_transfer() {
        let middle_stages = |stack: Option<&str>, link_ms: f64| {
            let timed = json!({ "prefill": 50, "transfer": 90 });
            let account = json!({ "stack": stack, "stages_ms": timed, "predicted_stages_ms": { "transfer": link_ms } });
            stages_ms(&account).unwrap()[3..7].to_vec()
        };
        assert_eq!(middle_stages(None, 2.0), [50.0, 0.0, 90.0, 0.0]);
        assert_eq!(middle_stages(Some("vLLM"), 2.0), [50.0, 0.0, 2.0, 88.0]);
        assert_eq!(middle_stages(Some("vLLM"), 200.0), [50.0, 0.0, 90.0, 0.0]);
        assert_eq!(middle_stages(Some("SGLang"), 30.0), [20.0, 0.0, 30.0, 90.0]);
    }
}
