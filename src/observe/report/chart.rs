//! Charts as SVG.

use std::fmt::{Result, Write};

use html_escape::encode_text as text;

use super::record::RunRecord;

/// One colour for each run. They show on light and on dark.
pub(super) const COLOURS: [&str; 20] = [
    "#2a7de1", "#f07b16", "#1fa362", "#d6404e", "#9467d8", "#17b3c1", "#c9a400", "#e06ab8", "#8c7a6b",
    "#7fb82e", "#84b6f4", "#f8b878", "#7fd6a8", "#f0949c", "#c5aeee", "#0d7480", "#7d6a10", "#962f72",
    "#999999", "#4a7015",
];

/// A number in about four digits.
pub fn short(value: f64) -> String {
    let rounded = |value: f64| format!("{value:.3e}").parse().unwrap_or(value);
    match value.abs() {
        0.0 => "0".to_owned(),
        1e4..1e6 => format!("{}k", rounded(value / 1e3)),
        1e6..1e9 => format!("{}M", rounded(value / 1e6)),
        1e-4..1e4 => rounded(value).to_string(),
        _ => format!("{:e}", rounded(value)),
    }
}

/// Maps values to pixels.
struct Scale {
    values: [f64; 2],
    pixels: [f64; 2],
}

impl Scale {
    fn over(values: impl Iterator<Item = f64>, pixels: [f64; 2]) -> Self {
        let [low, high] = values
            .fold([f64::INFINITY, f64::NEG_INFINITY], |[low, high], value| [low.min(value), high.max(value)]);
        let values = match low.abs() * 1e-3 + 1e-300 {
            _ if low > high || low == 0.0 && high == 0.0 => [0.0, 1.0],
            least if high - low < least => [low - 100.0 * least, high + 100.0 * least],
            _ => [low, high],
        };
        Self { values, pixels }
    }

    fn at(&self, value: f64) -> f64 {
        let ([low, high], [start, end]) = (self.values, self.pixels);
        ((start + (value - low) / (high - low) * (end - start)) * 10.0).round() / 10.0
    }

    /// Two to six round values, each with its place.
    fn ticks(&self) -> impl Iterator<Item = (String, f64)> {
        let ([low, high], least) = (self.values, (self.values[1] - self.values[0]) / 5.0);
        let steps = [1.0, 2.0, 5.0, 10.0].map(|factor| factor * 10f64.powf(least.log10().floor()));
        let step = steps.into_iter().find(|&step| step >= least).unwrap_or(least);
        let values = (0..7).map(move |number| ((low / step).ceil() + f64::from(number)) * step);
        values.filter(move |&value| value <= high).map(|value| (short(value), self.at(value)))
    }
}

/// A line for each run.
pub(super) fn curves(page: &mut String, runs: &[Vec<[f64; 2]>]) -> Result {
    let along = |axis: usize| runs.iter().flatten().map(move |point| point[axis]);
    let (x, y) = (Scale::over(along(0), [52.0, 365.0]), Scale::over(along(1), [190.0, 10.0]));
    write!(page, "<svg viewBox='0 0 380 215' role=img>")?;
    for (label, at) in y.ticks() {
        write!(
            page,
            "<line x1=52 x2=365 y1={at} y2={at} /><text x=47 y={at} dy=4 text-anchor=end>{label}</text>"
        )?;
    }
    for (label, at) in x.ticks() {
        write!(
            page,
            "<line x1={at} x2={at} y1=10 y2=194 /><text x={at} y=207 text-anchor=middle>{label}</text>"
        )?;
    }
    for (points, colour) in runs.iter().zip(COLOURS) {
        let places = Vec::from_iter(points.iter().map(|point| (x.at(point[0]), y.at(point[1]))));
        write!(page, "<polyline stroke={colour} points='")?;
        for (x, y) in &places {
            write!(page, "{x},{y} ")?;
        }
        write!(page, "'/>")?;
        if places.len() <= 30 {
            for (x, y) in &places {
                write!(page, "<circle cx={x} cy={y} r=2 fill={colour} />")?;
            }
        }
    }
    write!(page, "</svg>")
}

/// A bar for each run's life, with a mark for each event.
pub(super) fn timeline(page: &mut String, runs: &[RunRecord]) -> Result {
    let (x, bottom) =
        (Scale::over(runs.iter().map(|run| run.seconds).chain([0.0]), [15.0, 975.0]), 24 * runs.len() + 4);
    write!(page, "<svg viewBox='0 0 1000 {}' role=img>", bottom + 18)?;
    for (label, at) in x.ticks() {
        write!(
            page,
            "<line x1={at} x2={at} y1=0 y2={bottom} /><text x={at} y={bottom} dy=13 text-anchor=middle>{label} s</text>"
        )?;
    }
    for ((run, colour), y) in runs.iter().zip(COLOURS).zip((14..).step_by(24)) {
        write!(
            page,
            "<rect x=15 y={} width={:.1} height=6 fill={colour} />",
            y - 3,
            x.at(run.seconds) - 15.0
        )?;
        for event in &run.events {
            let mark = if event.is_replacement { '✕' } else { '▶' };
            write!(
                page,
                "<text x={} y={y} dy=5 font-size=15 text-anchor=middle>{mark}<title>{}</title></text>",
                x.at(event.time),
                text(&event.text)
            )?;
        }
    }
    write!(page, "</svg>")?;
    if runs.iter().any(|run| !run.events.is_empty()) {
        write!(page, "<p>✕ is a replaced process, and ▶ a resume.")
    } else {
        Ok(())
    }
}
