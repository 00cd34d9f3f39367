//! A run's figures as a table, for the terminal and for the page.

use super::{
    finding,
    record::Record,
    summary::{Percentiles, Summary},
    units::time,
};

fn spread(Percentiles { p50, p95, p99 }: Percentiles) -> String {
    if p50.is_none() { time(None) } else { [p50, p95, p99].map(time).join(" / ") }
}

fn warm_up(summary: &Summary) -> String {
    format!("{} requests, {} failed, TTFT {}", summary.requests, summary.failed, time(summary.ttft_ms.p50))
}

/// A label, and a cell for each run.
pub(super) fn rows(runs: &[&Record]) -> Vec<(&'static str, Vec<String>)> {
    let row = |label, cell: fn(&Record, &Summary) -> String| {
        (label, Vec::from_iter(runs.iter().map(|run| cell(run, &run.summary))))
    };
    let rows = [
        row("Requests", |_, s| format!("{} in {:.1} s, {} failed", s.requests, s.duration_s, s.failed)),
        row("SLO", |run, _| {
            format!("TTFT {}, TPOT {}", time(Some(1e3 * run.slo.ttft)), time(Some(1e3 * run.slo.inter_token)))
        }),
        row("Within it", |_, s| format!("{:.1}%, or {:.2} a second", 100.0 * s.slo_attainment, s.goodput_rps)),
        row("TTFT, P50 / P95 / P99", |_, s| spread(s.ttft_ms)),
        row("TTFT in the server", |_, s| spread(s.server_ttft_ms)),
        row("Time per output token", |_, s| spread(s.tpot_ms)),
        row("Gap between tokens", |_, s| spread(s.itl_ms)),
        row("Tokens a second, a request", |_, s| {
            s.request_tok_s.p50.map_or(time(None), |rate| format!("{rate:.1} at the median"))
        }),
        row("Tokens a second, in all", |_, s| format!("{:.1}", s.system_tok_s)),
        row("Not handed off", |_, s| {
            s.server_ttft_ms.p50.map_or(time(None), |_| format!("{} deflected, {} kept", s.deflected, s.kept))
        }),
        row("Warm-up, left out", |run, _| run.warm_up.as_ref().map_or(time(None), warm_up)),
    ];
    rows.into_iter().filter(|(_, cells)| cells.iter().any(|cell| *cell != time(None))).collect()
}

pub(super) fn render(runs: &[&Record]) -> String {
    let mut text = String::new();
    for run in runs {
        text += &format!(
            "{} ({})\n{}\n\n",
            run.title,
            run.source.describe().to_lowercase().replace("gpu", "GPU"),
            finding::of(run)
        );
    }
    for (label, cells) in rows(runs) {
        text += cells.iter().fold(format!("{label:<28}"), |line, cell| format!("{line}{cell:<38}")).trim_end();
        text += "\n";
    }
    for level in &runs[0].levels {
        let share = 100.0 * level.summary.slo_attainment;
        let p95 = time(level.summary.ttft_ms.p95);
        text +=
            &format!("{:<28}{share:.0}% within the SLO, P95 TTFT {p95}\n", format!("At {:.3} a second", level.rate));
    }
    text
}
