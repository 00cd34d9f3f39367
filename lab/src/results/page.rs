//! The report: one HTML file with no script, which needs nothing else.

use minijinja::{Environment, context, value::Serde};

use super::{
    charts::{self, Chart},
    finding, parts,
    record::Record,
    sample::Sample,
    summary::{nearest_rank, quantiles},
    terminal,
};
use crate::failure::{Failure, Result};

const BLUE: usize = 3;
const ORANGE: usize = 5;
const GREEN: usize = 6;
const LOAD_BINS: usize = 8;

pub(super) fn render(runs: &[&Record]) -> Result<String> {
    let drawn = |chart: fn(&Record) -> Option<Result<Chart>>| runs.iter().map(|run| chart(run).transpose()).collect();
    let all =
        [stages, layers, ttft, gaps, load, cold_starts].map(drawn).into_iter().collect::<Result<Vec<Vec<_>>>>()?;
    let mut rows = Vec::from_iter(all.into_iter().filter(|row| row.iter().any(Option::is_some)));
    if let [_] = runs {
        rows = vec![rows.into_iter().flatten().collect()];
    }
    let heads = Vec::from_iter(runs.iter().map(|run| (&run.title, run.source.describe(), finding::of(run))));
    let plan = Serde(&runs[0].plan);
    let values = context! { plan, runs => Serde(heads), table => Serde(terminal::rows(runs)), charts => Serde(rows) };
    // The name turns escaping on.
    Environment::new().render_named_str("page.html", include_str!("page.html"), values).map_err(Failure::runtime)
}

fn stages(run: &Record) -> Option<Result<Chart>> {
    let all = run.by_ttft();
    let row = |percent| {
        let (ttft, sample) = nearest_rank(&all, percent)?;
        Some((format!("P{percent}"), parts::of(*ttft, sample.stages_ms?).to_vec()))
    };
    let rows = [50, 95, 99].into_iter().map(row).collect::<Option<_>>()?;
    Some(charts::stacks(
        "Where the time to first token went",
        "ms",
        &Vec::from_iter(parts::NAMES.into_iter().zip(0..)),
        rows,
    ))
}

fn layers(run: &Record) -> Option<Result<Chart>> {
    let layers = run.layers.as_ref()?;
    let kinds = [&layers.compute, &layers.transfer].into_iter().enumerate();
    let spans = Vec::from_iter(
        kinds.flat_map(|(at, all)| all.iter().map(move |&(layer, from, until)| (at, usize::from(layer), from, until))),
    );
    let count = spans.iter().map(|span| span.1).max()? + 1;
    let rows = Vec::from_iter(
        (0..count).map(|layer| if layer % count.div_ceil(8) == 0 { format!("layer {layer}") } else { String::new() }),
    );
    let series = [("compute", BLUE), ("transfer", ORANGE)];
    Some(charts::spans("One slow hand-off, layer by layer", "ms from the start of its prefill", &series, &rows, &spans))
}

fn curve(quantiles: &[f64]) -> Vec<(f64, f64)> {
    quantiles.iter().copied().zip((0..).map(f64::from)).collect()
}

fn curve_of(run: &Record, value: fn(&Sample) -> Option<f64>) -> Vec<(f64, f64)> {
    curve(&quantiles(run.samples.iter().filter_map(value).collect()))
}

fn ttft(run: &Record) -> Option<Result<Chart>> {
    run.summary.ttft_ms.p50?;
    Some(charts::lines(
        "Time to first token",
        ["ms", "% of requests"],
        &[(("TTFT", BLUE), curve_of(run, Sample::good_ttft))],
    ))
}

fn gaps(run: &Record) -> Option<Result<Chart>> {
    run.summary.itl_ms.p50?;
    // The single longest gap would squeeze the rest against the axis.
    let gaps = curve(&run.gaps_ms[..run.gaps_ms.len().min(100)]);
    let lines =
        [(("each gap, up to P99", ORANGE), gaps), (("a request's mean (TPOT)", BLUE), curve_of(run, Sample::tpot_ms))];
    Some(charts::lines("Time between tokens", ["ms", "%"], &lines))
}

/// Against the rates of a sweep, or else against the requests that were under way when each came.
fn load(run: &Record) -> Option<Result<Chart>> {
    let (unit, points): (_, Vec<(f64, f64, f64)>) = if run.levels.is_empty() {
        let mut ends = Vec::from_iter(run.samples.iter().map(|sample| sample.due_s + sample.total_ms / 1e3));
        ends.sort_by(f64::total_cmp);
        let crowd =
            |index: usize, sample: &Sample| index.saturating_sub(ends.partition_point(|&end| end <= sample.due_s));
        let mut all = Vec::from_iter(
            run.samples.iter().enumerate().filter_map(|(at, one)| Some((crowd(at, one), one.good_ttft()?))),
        );
        all.sort_by_key(|(crowd, _)| *crowd);
        let width = all.last()?.0 / LOAD_BINS + 1;
        let point = |bin: &[(usize, f64)]| {
            let times = quantiles(bin.iter().map(|(_, ttft)| *ttft).collect());
            (bin[bin.len() / 2].0 as f64, times[50], times[95])
        };
        ("requests under way at its arrival", all.chunk_by(|a, b| a.0 / width == b.0 / width).map(point).collect())
    } else {
        let levels =
            run.levels.iter().filter_map(|at| Some((at.rate, at.summary.ttft_ms.p50?, at.summary.ttft_ms.p95?)));
        ("requests a second", levels.collect())
    };
    let (p50, p95) = points.iter().map(|&(load, p50, p95)| ((load, p50), (load, p95))).unzip();
    let limit = Vec::from_iter([0.0, points.last()?.0].map(|load| (load, 1e3 * run.slo.ttft)));
    let lines = [(("P50", BLUE), p50), (("P95", ORANGE), p95), (("the limit", GREEN), limit)];
    Some(charts::lines("Time to first token against load", [unit, "ms"], &lines))
}

fn cold_starts(run: &Record) -> Option<Result<Chart>> {
    let names = run.cold_starts.first()?.seconds.phases().map(|(name, _)| name);
    let rows = run
        .cold_starts
        .iter()
        .take(16)
        .map(|one| (one.worker.clone(), one.seconds.phases().map(|(_, seconds)| seconds).to_vec()));
    Some(charts::stacks(
        "Cold start",
        "seconds",
        &Vec::from_iter(names.into_iter().zip([2, BLUE, GREEN, 4])),
        rows.collect(),
    ))
}
