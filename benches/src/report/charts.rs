//! Charts, as SVG. One with nothing to show is empty.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

const WIDTH: i32 = 960;
const TOP: i32 = 64;
const GREY: RGBColor = RGBColor(0x99, 0x99, 0x99);

/// Okabe and Ito's colours, which most colour-blind readers can tell apart.
#[rustfmt::skip]
const COLOURS: [(RGBColor, &[&str]); 7] = [
    (RGBColor(0xd5, 0x5e, 0x00), &["cold", "quickmatch", "prepopulate"]),
    (RGBColor(0x00, 0x72, 0xb2), &["faasnap", "guest, with its faults"]),
    (RGBColor(0x00, 0x9e, 0x73), &["reap"]),
    (RGBColor(0x56, 0xb4, 0xe9), &["lazy"]),
    (RGBColor(0xe6, 0x9f, 0x00), &["rewind", "attach"]),
    (RGBColor(0xcc, 0x79, 0xa7), &["warm"]),
    (RGBColor(0x22, 0x22, 0x22), &["firecracker"]),
];

type Canvas<'a> = DrawingArea<SVGBackend<'a>, Shift>;

pub struct Bar<'a> {
    pub group: &'a str,
    pub label: &'a str,
    /// Each is coloured by its name.
    pub parts: Vec<(&'a str, f64)>,
}

pub struct Line<'a> {
    pub label: &'a str,
    pub points: Vec<(f64, f64)>,
}

impl Bar<'_> {
    fn total(&self) -> f64 {
        self.parts.iter().map(|(_, value)| value).sum()
    }
}

/// Stacks that lie on their sides. Each group has its own scale.
pub fn bars(title: &str, bars: &[Bar]) -> Result<String> {
    const ROW: i32 = 17;
    const LEFT: i32 = 230;
    let groups = Vec::from_iter(bars.chunk_by(|a, b| a.group == b.group));
    let height = TOP + ROW * bars.len() as i32 + ROW / 2 * (groups.len() as i32 + 1);
    let names = bars.iter().flat_map(|bar| &bar.parts).map(|&(name, _)| name);
    draw(title, names, (WIDTH, height), |canvas| {
        let mut y = TOP;
        for group in &groups {
            let scale = f64::from(WIDTH - LEFT - 60) / highest(group.iter().map(Bar::total));
            write(canvas, group[0].group, (8, y + ROW / 2), HPos::Left, 14)?;
            for bar in *group {
                write(canvas, bar.label, (LEFT - 6, y + ROW / 2), HPos::Right, 13)?;
                let mut x = LEFT;
                for &(name, value) in &bar.parts {
                    let end = x + (value.max(0.0) * scale).round() as i32;
                    canvas.draw(&Rectangle::new(
                        [(x, y + 2), (end, y + ROW - 1)],
                        colour(name).filled(),
                    ))?;
                    x = end;
                }
                write(canvas, &number(bar.total()), (x + 5, y + ROW / 2), HPos::Left, 13)?;
                y += ROW;
            }
            y += ROW / 2;
        }
        Ok(())
    })
}

/// Upright bars of one part each, in groups, on one scale.
pub fn columns(title: &str, bars: &[Bar]) -> Result<String> {
    const FLOOR: i32 = 330;
    let groups = Vec::from_iter(bars.chunk_by(|a, b| a.group == b.group));
    let width = ((WIDTH - 20) / (bars.len() + groups.len()).max(1) as i32).min(60);
    let scale = f64::from(FLOOR - TOP - 16) / highest(bars.iter().map(Bar::total));
    draw(title, bars.iter().map(|bar| bar.label), (WIDTH, FLOOR + 30), |canvas| {
        let mut x = 10 + width / 2;
        for group in &groups {
            write(
                canvas,
                group[0].group,
                (x + width * group.len() as i32 / 2, FLOOR + 14),
                HPos::Center,
                14,
            )?;
            for bar in *group {
                let top = FLOOR - (bar.total().max(0.0) * scale).round() as i32;
                canvas.draw(&Rectangle::new(
                    [(x, top), (x + width - 1, FLOOR)],
                    colour(bar.label).filled(),
                ))?;
                write(
                    canvas,
                    &format!("{:.0}", bar.total()),
                    (x + width / 2, top - 7),
                    HPos::Center,
                    9,
                )?;
                x += width;
            }
            x += width;
        }
        Ok(())
    })
}

/// `units` are those of the two axes.
pub fn lines(
    title: &str,
    units: [&str; 2],
    lines: &[Line],
    is_logarithmic: bool,
) -> Result<String> {
    let points = || lines.iter().flat_map(|line| &line.points);
    let (right, top) =
        (1.05 * highest(points().map(|it| it.0)), 1.03 * highest(points().map(|it| it.1)));
    let left = points().map(|it| it.0).fold(right, f64::min).max(1e-3) / 1.05;
    draw(title, lines.iter().map(|line| line.label), (WIDTH / 2, 320), |canvas| {
        let mut builder = ChartBuilder::on(canvas);
        builder.margin_top(TOP).margin_right(16).x_label_area_size(40).y_label_area_size(56);
        // The two kinds of axis make charts of different types.
        macro_rules! plot {
            ($axis:expr) => {{
                let mut chart = builder.build_cartesian_2d($axis, 0.0..top)?;
                let label = |value: &f64| format!("{}", (value * 100.0).round() / 100.0);
                let mut mesh = chart.configure_mesh();
                mesh.max_light_lines(0).label_style(("sans-serif", 13)).x_labels(8).y_labels(6);
                mesh.x_desc(units[0])
                    .y_desc(units[1])
                    .x_label_formatter(&label)
                    .y_label_formatter(&label)
                    .draw()?;
                for Line { label, points } in lines {
                    chart.draw_series(LineSeries::new(
                        points.iter().copied(),
                        colour(label).stroke_width(2),
                    ))?;
                }
            }};
        }
        if is_logarithmic {
            plot!((left..right).log_scale().with_key_points(ticks(left, right)))
        } else {
            plot!(0.0..right)
        }
        Ok(())
    })
}

/// 1, 2, 5, 10 and so on.
fn ticks(from: f64, to: f64) -> Vec<f64> {
    let all = (-3..7).flat_map(|power| [1.0, 2.0, 5.0].map(|it| it * 10f64.powi(power)));
    all.filter(|tick| (from..to).contains(tick)).collect()
}

/// A canvas with a title, and a key to `names`.
fn draw<'a>(
    title: &str,
    names: impl Iterator<Item = &'a str>,
    (width, height): (i32, i32),
    paint: impl FnOnce(&Canvas) -> Result<()>,
) -> Result<String> {
    let (mut svg, mut key) = (String::new(), Vec::new());
    names.for_each(|name| key.extend(Some(name).filter(|name| !key.contains(name))));
    if !key.is_empty() {
        let canvas =
            SVGBackend::with_string(&mut svg, (width as u32, height as u32)).into_drawing_area();
        canvas.fill(&WHITE)?;
        write(&canvas, title, (8, 20), HPos::Left, 18)?;
        let mut x = 8;
        for name in key {
            canvas.draw(&Rectangle::new([(x, 40), (x + 10, 50)], colour(name).filled()))?;
            write(&canvas, name, (x + 13, 45), HPos::Left, 13)?;
            x += 24 + 11 * name.len() as i32 / 2;
        }
        paint(&canvas)?;
        canvas.present()?;
    }
    Ok(svg)
}

fn write(canvas: &Canvas, text: &str, at: (i32, i32), align: HPos, size: u32) -> Result<()> {
    let style = TextStyle::from(("sans-serif", size)).pos(Pos::new(align, VPos::Center));
    Ok(canvas.draw_text(text, &style, at)?)
}

fn colour(name: &str) -> RGBColor {
    COLOURS.iter().find(|(_, names)| names.contains(&name)).map_or(GREY, |&(colour, _)| colour)
}

fn highest(values: impl Iterator<Item = f64>) -> f64 {
    values.fold(1e-3, f64::max)
}

fn number(value: f64) -> String {
    format!("{value:.*}", usize::from(value < 100.0))
}
