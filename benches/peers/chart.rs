//! The rows that have another library as their peer, as a bar chart.

use std::fmt::Write;

use crate::table::{Row, figure};

const PEERS: [&str; 6] =
    ["ipc-channel", "iceoryx2", "serde-pickle", "procspawn", "multiprocessing.Pool", "torch"];
/// Room for the longest bar, for the figures after it, and for each letter of a row's name.
const BAR: f64 = 360.0;
const FIGURES: f64 = 200.0;
const LETTER: f64 = 7.0;

pub fn draw(rows: &[Row]) -> String {
    let has_peer = |row: &&Row| row.cases.get(1).is_some_and(|peer| PEERS.contains(&peer.name));
    let rows: Vec<&Row> = rows.iter().filter(has_peer).collect();
    let scale = BAR / rows.iter().map(|row| row.ratios()[1]).fold(1.0, f64::max);
    let left = 20.0 + LETTER * rows.iter().map(|row| row.work.len()).max().unwrap_or(0) as f64;
    let (width, height) = (left + BAR + FIGURES, 50 + 40 * rows.len());

    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' \
         font-family='sans-serif' font-size='13'>\n\
         <rect width='100%' height='100%' fill='white'/>\n\
         <text x='12' y='24' font-size='15' font-weight='bold'>\
         Speed as a multiple of the peer's (longer is faster)</text>\n"
    );
    for (index, row) in rows.iter().enumerate() {
        let top = 42 + 40 * index;
        writeln!(
            svg,
            "<text x='{}' y='{}' text-anchor='end'>{}</text>",
            left - 10.0,
            top + 20,
            row.work
        )
        .unwrap();
        let bars = [
            (row.ratios()[1], "#1f6feb", format!("{}x:", figure(row.ratios()[1]))),
            (1.0, "#adb5bd", format!("{}:", row.cases[1].name)),
        ];
        for (line, ((ratio, colour, label), case)) in bars.into_iter().zip(&row.cases).enumerate() {
            let (y, width) = (top + 16 * line, ratio * scale);
            writeln!(
                svg,
                "<rect x='{left}' y='{y}' width='{width:.1}' height='14' fill='{colour}'/>\
                 <text x='{:.1}' y='{}' font-size='12'>{label} {} {}</text>",
                left + width + 6.0,
                y + 11,
                figure(case.median()),
                row.unit,
            )
            .unwrap();
        }
    }
    svg + "</svg>\n"
}
