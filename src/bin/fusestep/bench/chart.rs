//! Draws throughput against size, with the ceiling.

use std::path::Path;

use anyhow::{Result, ensure};
use plotters::element::DashedPathElement;
use plotters::prelude::*;

use super::record::Record;
use super::table::with_prefix;

/// The palette of Okabe and Ito, which stays distinct with colour blindness.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
];
const FONT: &str = "sans-serif";

/// Refuses a path that cannot take the chart, before any time is spent on it.
pub fn check_path(path: &Path) -> Result<()> {
    let folder = path.parent().filter(|folder| *folder != Path::new(""));
    ensure!(folder.is_none_or(Path::is_dir), "the folder for the chart {path:?} is missing");
    ensure!(!path.is_dir(), "the chart {path:?} is a folder; name a file");
    ensure!(
        path.extension().is_none_or(|extension| extension.eq_ignore_ascii_case("svg")),
        "charts are drawn only as SVG, so name this one {:?}",
        path.with_extension("svg")
    );
    Ok(())
}

fn step(record: &Record) -> (f64, f64) {
    (record.case.workload.params() as f64, record.params_per_s)
}

fn ceiling(record: &Record) -> (f64, f64) {
    (step(record).0, record.params_per_s / record.ceiling_share)
}

/// An axis around `values`, which is `margin` times wider at each end.
fn axis(values: impl Iterator<Item = f64> + Clone, margin: f64) -> std::ops::Range<f64> {
    values.clone().fold(f64::MAX, f64::min) / margin..values.fold(0.0, f64::max) * margin
}

/// An SVG with a line for each rule, in the formats and options of the first record.
pub fn draw(records: &[Record]) -> Result<String> {
    let mut svg = String::new();
    plot(records, SVGBackend::with_string(&mut svg, (860, 520)))?;
    Ok(svg)
}

fn plot(records: &[Record], backend: SVGBackend) -> Result<()> {
    let features = records[0].case.features();
    let shown: Vec<_> =
        records.iter().filter(|record| record.case.features() == features).collect();
    let points = shown.iter().flat_map(|record| [step(record), ceiling(record)]);

    let rates = axis(points.clone().map(|(_, rate)| rate), 2.5);
    // Left alone, plotters labels only the powers of ten in part of a short axis.
    let round = (0..15).flat_map(|power| [1.0, 2.0, 5.0].map(|digit| digit * 10_f64.powi(power)));
    let ticks = round.filter(|tick| rates.contains(tick)).collect();

    let area = backend.into_drawing_area();
    area.fill(&WHITE)?;
    let area =
        area.margin(12, 0, 0, 0).titled(&format!("Optimizer steps: {features}"), (FONT, 24))?;
    let mut chart = ChartBuilder::on(&area)
        .caption(records[0].device.to_string(), (FONT, 16))
        .margin(12)
        .x_label_area_size(50)
        .y_label_area_size(70)
        .build_cartesian_2d(
            axis(points.map(|(size, _)| size), 1.5).log_scale(),
            rates.log_scale().with_key_points(ticks),
        )?;
    chart
        .configure_mesh()
        .light_line_style(BLACK.mix(0.04))
        .bold_line_style(BLACK.mix(0.15))
        .label_style((FONT, 16))
        .x_desc("parameters")
        .y_desc("parameters updated per second")
        .x_label_formatter(&|&size| with_prefix(size))
        .y_label_formatter(&|&rate| with_prefix(rate))
        .draw()?;

    let rules = shown.chunk_by(|a, b| a.case.rule() == b.case.rule());
    for (series, colour) in rules.zip(COLOURS.into_iter().cycle()) {
        let mut series = series.to_vec();
        series.sort_by_key(|record| record.case.workload.params());
        let ceilings: Vec<_> = series.iter().copied().map(ceiling).collect();
        chart.draw_series(ceilings.iter().map(|&point| Circle::new(point, 3, colour)))?;
        chart.draw_series(DashedLineSeries::new(ceilings, 6, 4, colour.into()))?;
        let line = colour.filled().stroke_width(2);
        chart
            .draw_series(LineSeries::new(series.iter().copied().map(step), line).point_size(3))?
            .label(series[0].case.rule())
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 22, y)], line));
    }
    chart
        .draw_series(std::iter::empty::<Circle<(f64, f64), u32>>())?
        .label("ceiling: same bytes, no maths")
        .legend(|(x, y)| DashedPathElement::new([(x, y), (x + 22, y)], 6, 4, BLACK));
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::LowerRight)
        .label_font((FONT, 16))
        .background_style(WHITE.mix(0.9))
        .border_style(BLACK.mix(0.3))
        .draw()?;
    Ok(area.present()?)
}
