//! The Prometheus pages of vLLM and SGLang servers.

use kvfabric_scheduler::Seconds;

/// A histogram of the time that a server spent on a request's prefill, and a label that its series must have.
const PREFILL_TIMES: [(&str, &str); 2] =
    [("vllm:request_prefill_time_seconds", ""), ("sglang:per_stage_req_latency_seconds", r#"stage="prefill_forward""#)];

/// What a connector counts of its transfers, over all ranks.
struct Transfers {
    size: &'static str,
    time: &'static str,
    /// The bytes a second that one unit of size in one unit of time is.
    unit: f64,
}

const TRANSFERS: [Transfers; 5] = [
    Transfers { size: "vllm:kvfabric_loaded_bytes_total", time: "vllm:kvfabric_wire_seconds_sum", unit: 1.0 },
    Transfers { size: "sglang:kvfabric_sent_bytes_total", time: "sglang:kvfabric_wire_seconds_sum", unit: 1.0 },
    Transfers { size: "vllm:nixl_bytes_transferred_sum", time: "vllm:nixl_xfer_time_seconds_sum", unit: 1.0 },
    Transfers { size: "vllm:mooncake_bytes_transferred_sum", time: "vllm:mooncake_xfer_time_seconds_sum", unit: 1.0 },
    Transfers {
        size: "sglang:kv_transfer_total_mb_sum",
        time: "sglang:kv_transfer_latency_ms_sum",
        unit: 1024.0 * 1024.0 * 1e3,
    },
];

/// The pages of some servers, one after another.
#[derive(Default)]
pub(super) struct Metrics(pub(super) String);

impl Metrics {
    /// Of the first series of this name.
    pub(super) fn label(&self, name: &str, label: &str) -> Option<&str> {
        let (labels, _) = self.series(name).next()?;
        let start = format!("{label}=\"");
        labels.split(',').find_map(|pair| pair.strip_prefix(&start)?.strip_suffix('"'))
    }

    /// How many series have this name.
    pub(super) fn count(&self, name: &str) -> usize {
        self.series(name).count()
    }

    /// The mean prefill time of the requests that have ended since `before`.
    pub(super) fn prefill_time_since(&self, before: &Self) -> Option<Seconds> {
        PREFILL_TIMES.iter().find_map(|(name, label)| {
            let count = self.growth(before, &format!("{name}_count"), label)?;
            Some(self.growth(before, &format!("{name}_sum"), label)? / count)
        })
    }

    /// The bytes a second of one rank's transfers since `before`.
    pub(super) fn transfer_rate_since(&self, before: &Self) -> Option<f64> {
        TRANSFERS.iter().find_map(|Transfers { size, time, unit }| {
            Some(unit * self.growth(before, size, "")? / self.growth(before, time, "")?)
        })
    }

    /// None unless it has grown.
    fn growth(&self, before: &Self, name: &str, label: &str) -> Option<f64> {
        Some(self.sum(name, label) - before.sum(name, label)).filter(|growth| growth.is_finite() && *growth > 0.0)
    }

    fn sum(&self, name: &str, label: &str) -> f64 {
        self.series(name).filter(|(labels, _)| labels.contains(label)).map(|(_, value)| value).sum()
    }

    /// The labels and the value of each.
    fn series(&self, name: &str) -> impl Iterator<Item = (&str, f64)> {
        self.0.lines().filter_map(move |line| {
            let (labels, value) = line.strip_prefix(name)?.strip_prefix('{')?.rsplit_once('}')?;
            Some((labels, value.trim().parse().ok()?))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sglang(requests: f64) -> Metrics {
        Metrics(format!(
            r#"sglang:per_stage_req_latency_seconds_sum{{stage="prefill_forward",tp_rank="0"}} {}
sglang:per_stage_req_latency_seconds_count{{stage="prefill_forward",tp_rank="0"}} {requests}
sglang:per_stage_req_latency_seconds_sum{{stage="prefill_waiting",tp_rank="0"}} {requests}
sglang:kv_transfer_total_mb_sum{{tp_rank="0"}} {requests}
sglang:kv_transfer_latency_ms_sum{{tp_rank="0"}} {}"#,
            0.25 * requests,
            500.0 * requests,
        ))
    }

    #[test]
    fn times_and_rates_are_of_the_requests_between_two_pages() {
        assert_eq!(sglang(5.0).prefill_time_since(&sglang(3.0)), Some(0.25));
        assert_eq!(sglang(5.0).transfer_rate_since(&sglang(3.0)), Some(2.0 * 1024.0 * 1024.0));
        assert_eq!(sglang(3.0).prefill_time_since(&sglang(3.0)), None);
        assert_eq!(sglang(3.0).transfer_rate_since(&sglang(3.0)), None);
    }
}
