//! What the terminal shows.

use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length, Min};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::symbols::Marker;
use ratatui::text::Line;
use ratatui::widgets::{
    Axis, Block, Chart, Dataset, GraphType, LineGauge, Paragraph, Row, Table, TableState, Wrap,
};

use super::{Screen, WatchedRun};
use crate::observe::report::short;
use crate::observe::view::{Process, View};

/// The columns that a ring's gauge takes.
const GAUGE_WIDTH: u16 = 40;

pub(super) fn screen(frame: &mut Frame<'_>, Screen { runs, attached, rows }: &mut Screen) {
    let [body, keys] = frame.area().layout(&Layout::vertical([Fill(1), Length(1)]));
    match attached.and_then(|owner| runs.get(&owner)) {
        Some(run) => attached_run(frame, body, run, &mut rows[1]),
        None if runs.is_empty() => frame.render_widget("No run of yours is live.", body),
        None => frame.render_stateful_widget(
            table(View::COLUMNS, runs.values().map(|run| run.view.cells())),
            body,
            &mut rows[0],
        ),
    }
    let help = if attached.is_some() {
        "↑↓ scroll   Esc all runs   q quit"
    } else {
        "↑↓ choose   Enter attach   q quit"
    };
    frame.render_widget(help.dim(), keys);
}

fn table<const N: usize>(
    columns: [(&'static str, usize); N],
    rows: impl Iterator<Item = [String; N]>,
) -> Table<'static> {
    let widths = columns
        .iter()
        .enumerate()
        .map(|(at, (_, width))| if at + 1 == N { Min } else { Length }(*width as u16));
    let header = Row::new(columns.map(|(name, _)| name)).bold();
    Table::new(rows.map(Row::new), widths).header(header).row_highlight_style(Style::new().reversed())
}

fn attached_run(
    frame: &mut Frame<'_>,
    area: Rect,
    WatchedRun { view, history, has_ended, .. }: &WatchedRun,
    rows: &mut TableState,
) {
    let across = (area.width / GAUGE_WIDTH).max(1);
    let heights = [view.processes.len() as u16 + 2, (view.rings.len() as u16).div_ceil(across) + 1];
    let parts = [
        Length(1),
        Length(3),
        Length(heights[0].min(area.height / 3 + 1)),
        Length(heights[1].min(area.height / 5 + 1)),
        Fill(1),
    ];
    let [title, verdict, processes, rings, charts] = area.layout(&Layout::vertical(parts));
    let state = if *has_ended { "has ended" } else { "is live" };
    frame.render_widget(format!("{} (process {}) {state}", view.title(), view.pid).bold(), title);
    let text = view.verdict.as_ref().map_or("Measuring...".to_owned(), ToString::to_string);
    frame.render_widget(Paragraph::new(text).yellow().wrap(Wrap { trim: true }), verdict);
    frame.render_stateful_widget(
        table(Process::COLUMNS, view.processes.iter().map(Process::cells)),
        processes,
        rows,
    );

    let places = rings
        .rows()
        .flat_map(|row| row.layout_vec(&Layout::horizontal(vec![Fill(1); across.into()]).spacing(2)));
    for (ring, place) in view.rings.iter().zip(places) {
        let label = format!("{:12} {:>13}", ring.name, format!("{}/{}", ring.used, ring.capacity));
        let ratio = ring.used as f64 / ring.capacity.max(1) as f64;
        let gauge = LineGauge::default().label(label).ratio(ratio.min(1.0)).filled_symbol("━");
        frame.render_widget(gauge.filled_style(Color::Cyan).unfilled_style(Color::DarkGray), place);
    }

    let (name, score) = view.score();
    let titles =
        [view.speed(), score.map_or(format!("no {name} is logged"), |score| format!("{name} {score:.4}"))];
    for (series, (title, place)) in
        titles.into_iter().zip(charts.layout::<2>(&Layout::horizontal([Fill(1); 2]))).enumerate()
    {
        let ages = (0..history.len()).rev().map(|age| age as f64 / -2.0);
        let points: Vec<_> =
            ages.zip(history).filter_map(|(time, values)| Some((time, values[series]?))).collect();
        frame.render_widget(
            chart(&points, series == 0).block(Block::bordered().title(Line::from(title).bold())),
            place,
        );
    }
}

fn chart(points: &[(f64, f64)], starts_at_zero: bool) -> Chart<'_> {
    let values = || points.iter().map(|(_, value)| *value).chain(starts_at_zero.then_some(0.0));
    let (low, high) = (values().reduce(f64::min).unwrap_or(0.0), values().reduce(f64::max).unwrap_or(1.0));
    let oldest = points.first().map_or(0.0, |(time, _)| *time).min(-10.0);
    Chart::new(vec![
        Dataset::default().marker(Marker::Braille).graph_type(GraphType::Line).green().data(points),
    ])
    .x_axis(
        Axis::default()
            .bounds([oldest, 0.0])
            .labels([format!("{oldest:.0} s"), "now".to_owned()])
            .dark_gray(),
    )
    .y_axis(Axis::default().bounds([low, high.max(low + 1e-12)]).labels([low, high].map(short)).dark_gray())
}
