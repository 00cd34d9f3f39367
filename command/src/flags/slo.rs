//! The limits that requests are held to.

use kvfabric_scheduler::Slo;

use super::number;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Class {
    /// 800 ms to the first token, and 40 between tokens
    Chat,
    /// 300 and 25
    Agent,
    /// 60,000 and 500
    Batch,
}

#[derive(clap::Args)]
pub struct SloFlags {
    /// The limits that a request must meet to count as good
    #[arg(long, value_enum, default_value = "chat")]
    slo: Class,
    /// Another limit for the first token
    #[arg(long, value_name = "MS", value_parser = number::<86_400_000>)]
    ttft_ms: Option<f64>,
    /// Another limit between tokens
    #[arg(long, value_name = "MS", value_parser = number::<86_400_000>)]
    inter_token_ms: Option<f64>,
    /// The share of requests that must meet them, in a sweep or a plan
    #[arg(long, value_name = "X", default_value_t = 0.95, value_parser = number::<1>)]
    pub attainment: f64,
}

impl SloFlags {
    pub fn get(&self) -> Slo {
        let class = [Slo::CHAT, Slo::AGENT, Slo::BATCH][self.slo as usize];
        let or = |ms: Option<f64>, seconds| ms.map_or(seconds, |ms| ms / 1e3);
        Slo::new(or(self.ttft_ms, class.ttft), or(self.inter_token_ms, class.inter_token))
    }
}
