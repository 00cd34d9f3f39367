//! The report's charts, as SVG.

use plotters::{coord::types::RangedCoordf64, prelude::*};
use serde::Serialize;

use crate::failure::{Failure, Result};

/// Okabe and Ito's palette, which colour-blind readers can tell apart, and two greys.
const COLOURS: [u32; 9] = [0x999999, 0x000000, 0xE69F00, 0x0072B2, 0xCC79A7, 0xD55E00, 0x009E73, 0x56B4E9, 0xCCCCCC];
const WIDTH: u32 = 520;
const FONT: (&str, u32) = ("sans-serif", 15);

#[derive(Serialize)]
pub(super) struct Chart {
    title: &'static str,
    svg: String,
    /// Names, each with its colour in CSS.
    legend: Vec<(String, String)>,
}

/// A name, and the number of its colour.
pub(super) type Series<'a> = (&'a str, usize);
/// Its series, its row from the top, and where it starts and ends.
pub(super) type Span = (usize, usize, f64, f64);

type Plot<'a, 'b> = ChartContext<'a, SVGBackend<'b>, Cartesian2d<RangedCoordf64, RangedCoordf64>>;
type Drawn = std::result::Result<(), DrawingAreaErrorKind<std::io::Error>>;

fn colour(number: usize) -> RGBColor {
    let [_, red, green, blue] = COLOURS[number % COLOURS.len()].to_be_bytes();
    RGBColor(red, green, blue)
}

fn tick(value: &f64) -> String {
    if *value >= 10_000.0 {
        format!("{}k", (value / 100.0).round() / 10.0)
    } else {
        ((value * 1e4).round() / 1e4).to_string()
    }
}

/// A record may have come from anywhere, so this keeps an axis finite.
fn end_of(values: impl Iterator<Item = f64>) -> f64 {
    1.04 * values.fold(1e-3, f64::max).min(1e12)
}

/// Keeps a point on the axes, since one far outside them overflows the count of pixels.
fn inside((x, y): (f64, f64), ends: (f64, f64)) -> (f64, f64) {
    (x.clamp(0.0, ends.0), y.clamp(0.0, ends.1))
}

fn draw(
    title: &'static str,
    series: &[Series],
    (height, labels): (u32, u32),
    (x, y): (f64, f64),
    paint: impl FnOnce(&mut Plot) -> Drawn,
) -> Result<Chart> {
    let mut svg = String::new();
    let attempt = |area: DrawingArea<SVGBackend, _>| {
        let mut builder = ChartBuilder::on(&area);
        paint(
            &mut builder
                .margin(8)
                .x_label_area_size(42)
                .y_label_area_size(labels)
                .build_cartesian_2d(0.0..x, 0.0..y)?,
        )?;
        area.present()
    };
    attempt(SVGBackend::with_string(&mut svg, (WIDTH, height)).into_drawing_area()).map_err(Failure::runtime)?;
    let legend =
        series.iter().map(|&(name, number)| (name.to_owned(), format!("#{:06x}", COLOURS[number % COLOURS.len()])));
    Ok(Chart { title, svg, legend: legend.collect() })
}

/// Horizontal bars. Rows with an empty name get no label.
pub(super) fn spans(
    title: &'static str,
    unit: &str,
    series: &[Series],
    rows: &[String],
    spans: &[Span],
) -> Result<Chart> {
    let (count, longest) = (rows.len() as f64, rows.iter().map(|row| row.chars().count().min(28)).max().unwrap_or(0));
    let (size, end) =
        ((300.min(60 + 50 * rows.len() as u32), 16 + 7 * longest as u32), end_of(spans.iter().map(|span| span.3)));
    let used = Vec::from_iter(
        series
            .iter()
            .enumerate()
            .filter(|(at, _)| spans.iter().any(|span| span.0 == *at && span.3 - span.2 > end / 2000.0)),
    );
    let ends = (end, count.max(1.0));
    draw(title, &Vec::from_iter(used.into_iter().map(|(_, one)| *one)), size, ends, |plot| {
        let mut mesh = plot.configure_mesh();
        mesh.disable_y_axis().disable_y_mesh().max_light_lines(0).x_labels(6).x_label_formatter(&tick);
        mesh.bold_line_style(BLACK.mix(0.1)).label_style(FONT).x_desc(unit).draw()?;
        // Where rows are many, two series share each of them, one above the other.
        let (lanes, height) = if series.len() == 2 { (1.0, 0.48) } else { (0.0, 0.7) };
        plot.draw_series(spans.iter().map(|&(at, row, from, until)| {
            let top = count - row as f64 - (1.0 - lanes) * 0.15 - lanes * 0.5 * at as f64;
            Rectangle::new(
                [inside((from, top), ends), inside((until, top - height), ends)],
                colour(series[at].1).filled(),
            )
        }))?;
        let label = |(row, name): (usize, &String)| {
            EmptyElement::at((0.0, count - row as f64 - 0.5))
                + Text::new(format!("{name:.28}"), (4 - size.1 as i32, -6), FONT)
        };
        plot.draw_series(rows.iter().enumerate().map(label)).map(drop)
    })
}

/// Each row's values, one after another.
pub(super) fn stacks(
    title: &'static str,
    unit: &str,
    series: &[Series],
    rows: Vec<(String, Vec<f64>)>,
) -> Result<Chart> {
    let mut all = Vec::new();
    for (row, (_, values)) in rows.iter().enumerate() {
        values.iter().enumerate().fold(0.0, |from, (at, value)| {
            all.push((at, row, from, from + value));
            from + value
        });
    }
    spans(title, unit, series, &Vec::from_iter(rows.into_iter().map(|(name, _)| name)), &all)
}

pub(super) fn lines(title: &'static str, [x, y]: [&str; 2], lines: &[(Series, Vec<(f64, f64)>)]) -> Result<Chart> {
    let points = || lines.iter().flat_map(|(_, points)| points);
    let ends = (end_of(points().map(|point| point.0)), end_of(points().map(|point| point.1)));
    draw(title, &Vec::from_iter(lines.iter().map(|(series, _)| *series)), (260, 62), ends, |plot| {
        let mut mesh = plot.configure_mesh();
        mesh.max_light_lines(0).x_labels(6).y_labels(6).x_label_formatter(&tick).y_label_formatter(&tick);
        mesh.bold_line_style(BLACK.mix(0.1)).label_style(FONT).x_desc(x).y_desc(y).draw()?;
        lines.iter().try_for_each(|((_, number), points)| {
            let dot = if points.len() < 30 { 3 } else { 0 };
            let points = points.iter().map(|&point| inside(point, ends));
            plot.draw_series(LineSeries::new(points, colour(*number).filled().stroke_width(2)).point_size(dot))
                .map(drop)
        })
    })
}

#[test]
fn a_value_far_off_the_axes_is_drawn_at_their_edge() {
    let bar = |from| spans("", "ms", &[("bar", 0)], &["row".into()], &[(0, 0, from, 1.0)]).unwrap().svg;
    assert_eq!(bar(2e16), bar(1.04));
    assert_eq!(bar(-2e16), bar(0.0));
    let line = |point| lines("", ["x", "y"], &[(("line", 0), vec![(1.0, 1.0), point])]).unwrap().svg;
    assert_eq!(line((-2e16, -2e16)), line((0.0, 0.0)));
}
