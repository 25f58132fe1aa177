//! Taking turns at the measurements, and printing their ratios.

/// In each round a row's two cases run one straight after the other, and the ratio is the median of
/// the rounds' ratios. So a slow spell of the machine falls on both sides alike.
const ROUNDS: usize = 9;

pub struct Case {
    pub name: &'static str,
    run: fn() -> f64,
    results: Vec<f64>,
}

/// The lowest, the median and the highest.
fn spread(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    [0, ROUNDS / 2, ROUNDS - 1].map(|index| values[index])
}

impl Case {
    pub fn median(&self) -> f64 {
        spread(self.results.iter().copied())[1]
    }
}

/// Three significant digits.
pub fn figure(value: f64) -> String {
    let decimals = [100.0, 10.0].iter().filter(|&&limit| value < limit).count();
    if value == 0.0 { "0".into() } else { format!("{value:.decimals$}") }
}

/// A bound on ours divided by the peer's, or on ours alone if there is no peer.
#[derive(Clone, Copy)]
pub enum Goal {
    AtLeast(f64),
    AtMost(f64),
    /// For times: the peer's divided by ours is at least this.
    Faster(f64),
    None,
}

pub struct Row {
    pub work: &'static str,
    pub unit: &'static str,
    goal: Goal,
    /// Ours, and then what it is compared with.
    pub cases: Vec<Case>,
}

impl Row {
    pub fn new(work: &'static str, unit: &'static str, goal: Goal) -> Self {
        Self { work, unit, goal, cases: Vec::new() }
    }

    pub fn case(mut self, name: &'static str, run: fn() -> f64) -> Self {
        self.cases.push(Case { name, run, results: Vec::new() });
        self
    }

    /// The lowest, the median and the highest.
    pub fn ratios(&self) -> [f64; 3] {
        spread((0..ROUNDS).map(|round| {
            let peer = self.cases.get(1).map_or(1.0, |peer| peer.results[round]);
            let ratio = self.cases[0].results[round] / peer;
            if matches!(self.goal, Goal::Faster(_)) { ratio.recip() } else { ratio }
        }))
    }
}

pub fn measure(rows: &mut [Row]) {
    for round in 1..=ROUNDS {
        eprintln!("round {round} of {ROUNDS}");
        for case in rows.iter_mut().flat_map(|row| &mut row.cases) {
            case.results.push((case.run)());
        }
    }
}

pub fn print(rows: &[Row]) {
    println!("| Work | Ours | Compared with | Ratio (range) | Target | Met |");
    println!("| --- | --- | --- | --- | --- | --- |");
    for row in rows {
        let cell = |case: &Case| format!("{}: {} {}", case.name, figure(case.median()), row.unit);
        let (peer, [low, ratio, high]) = (row.cases.get(1), row.ratios());
        let unit = peer.map_or(format!(" {}", row.unit), |_| "x".into());
        let (target, met) = match row.goal {
            Goal::AtLeast(goal) => (format!("at least {goal}{unit}"), Some(ratio >= goal)),
            Goal::AtMost(goal) => (format!("at most {goal}{unit}"), Some(ratio <= goal)),
            Goal::Faster(goal) => (format!("{goal}x as fast"), Some(ratio >= goal)),
            Goal::None => (String::new(), None),
        };
        let ratio = format!("{}x ({} to {})", figure(ratio), figure(low), figure(high));
        let (peer, ratio) = peer.map(|peer| (cell(peer), ratio)).unwrap_or_default();
        let met = met.map_or("", |met| if met { "yes" } else { "**no**" });
        println!(
            "| {} | {} | {peer} | {ratio} | {target} | {met} |",
            row.work,
            cell(&row.cases[0])
        );
    }
}
