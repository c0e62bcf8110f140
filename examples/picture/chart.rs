//! The chart of the loss.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

const COLOURS: [RGBColor; 3] = [RGBColor(0, 114, 178), RGBColor(213, 94, 0), RGBColor(0, 158, 115)];

pub struct Curve {
    pub label: String,
    /// The step and its loss.
    pub points: Vec<(u32, f64)>,
}

/// Writes an SVG.
pub fn save(curves: &[Curve], path: &Path) -> Result<()> {
    let points = || curves.iter().flat_map(|curve| &curve.points);
    let steps = points().map(|point| point.0).max().unwrap_or(1);
    let lowest = points().map(|point| point.1).fold(0.1, f64::min).max(1e-12);
    let highest = points().map(|point| point.1).fold(0.1, f64::max).min(1e3);
    let losses = 10f64.powf(lowest.log10().floor())..highest;

    let area = SVGBackend::new(path, (640, 360)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .margin(20)
        .x_label_area_size(40)
        .y_label_area_size(60)
        .build_cartesian_2d(0..steps, losses.log_scale())?;
    chart
        .configure_mesh()
        .light_line_style(TRANSPARENT)
        .label_style(("sans-serif", 16))
        .x_desc("step")
        .y_desc("mean squared error")
        .y_label_formatter(&|loss| format!("{loss:.0e}"))
        .draw()?;
    for (curve, colour) in curves.iter().zip(COLOURS) {
        let style = colour.stroke_width(2);
        chart
            .draw_series(LineSeries::new(curve.points.iter().copied(), style))?
            .label(&curve.label)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperRight)
        .label_font(("sans-serif", 16))
        .background_style(WHITE)
        .draw()?;
    Ok(area.present()?)
}
