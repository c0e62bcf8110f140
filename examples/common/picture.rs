//! The picture to fit, and the pictures that come out.

use std::path::Path;

use anyhow::{Context, Result};
use image::{Rgb, RgbImage, imageops};

/// Larger pictures are shrunk to this many pixels a side. The models are too small for more.
const MAX_SIDE: u32 = 128;
const ZOOM: u32 = 2;

pub struct Picture {
    pub width: u32,
    pub height: u32,
    /// Row by row: red, green and blue from 0 to 1, and a fourth value to fill a `vec4f`.
    pub pixels: Vec<[f32; 4]>,
}

impl Picture {
    /// The PNG at `path`, or else the landscape.
    pub fn open(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else { return Ok(Self::landscape(MAX_SIDE)) };
        let mut image =
            image::open(path).with_context(|| format!("cannot read {}", path.display()))?;
        if image.width().max(image.height()) > MAX_SIDE {
            image = image.thumbnail(MAX_SIDE, MAX_SIDE);
        }
        let image = image.into_rgb32f();
        let pixels = image.pixels().map(|&Rgb([r, g, b])| [r, g, b, 0.0]).collect();
        Ok(Self { width: image.width(), height: image.height(), pixels })
    }

    /// A sunset over hills and a lake, `side` pixels square.
    pub fn landscape(side: u32) -> Self {
        let at = |pixel: u32| (pixel as f32 + 0.5) / side as f32;
        let pixels = (0..side * side).map(|index| sunset(at(index % side), at(index / side)));
        Self { width: side, height: side, pixels: pixels.map(|[r, g, b]| [r, g, b, 0.0]).collect() }
    }

    pub fn area(&self) -> u32 {
        self.width * self.height
    }

    /// A picture of the same size with other pixels.
    pub fn with_pixels(&self, pixels: Vec<[f32; 4]>) -> Self {
        Self { pixels, ..*self }
    }

    /// The mean squared difference over all pixels and colours.
    pub fn loss(&self, other: &Self) -> f64 {
        let pairs = self.pixels.iter().zip(&other.pixels).flat_map(|(a, b)| a[..3].iter().zip(b));
        pairs.map(|(a, b)| f64::from(a - b).powi(2)).sum::<f64>() / f64::from(3 * self.area())
    }

    fn enlarged(&self) -> RgbImage {
        RgbImage::from_fn(self.width * ZOOM, self.height * ZOOM, |x, y| {
            let [r, g, b, _] = self.pixels[(y / ZOOM * self.width + x / ZOOM) as usize];
            Rgb([r, g, b].map(|value| (value * 255.0).round() as u8))
        })
    }
}

/// Writes pictures of one size in a row, as a PNG.
pub fn save_row(pictures: &[Picture], path: &Path) -> Result<()> {
    const GAP: u32 = 4;
    let stride = pictures[0].width * ZOOM + GAP;
    let (width, height) = (stride * pictures.len() as u32 - GAP, pictures[0].height * ZOOM);
    let mut row = RgbImage::from_pixel(width, height, Rgb([255; 3]));
    for (index, picture) in (0..).zip(pictures) {
        imageops::replace(&mut row, &picture.enlarged(), (index * stride).into(), 0);
    }
    row.save(path).with_context(|| format!("cannot write {}", path.display()))
}

/// The colour at `x` and `y`, both from 0 to 1.
fn sunset(x: f32, y: f32) -> [f32; 3] {
    const SHORE: f32 = 0.68;
    let mix = |under: [f32; 3], over: [f32; 3], share: f32| {
        std::array::from_fn(|i| under[i] + (over[i] - under[i]) * share.clamp(0.0, 1.0))
    };
    // Paints where `depth` is positive, with a soft edge.
    let paint = |under, over, depth: f32| mix(under, over, 0.5 + 80.0 * depth);
    if y > SHORE {
        let depth = y - SHORE;
        let mirrored = sunset(x + 0.12 * depth * (70.0 * y).sin(), SHORE - 1.7 * depth);
        return mix(mirrored, [0.1, 0.35, 0.5], 0.35);
    }
    let sky = mix([0.15, 0.2, 0.55], [1.0, 0.55, 0.3], y / 0.5);
    let sun = paint(sky, [1.0, 0.95, 0.65], 0.11 - (x - 0.66).hypot(y - 0.3));
    let peaks = 0.47 - 0.14 * (5.0 * x + 0.4).sin().abs() + 0.025 * (27.0 * x).sin();
    let hills = 0.58 + 0.05 * (8.0 * x + 2.0).sin();
    paint(paint(sun, [0.4, 0.25, 0.45], y - peaks), [0.08, 0.2, 0.15], y - hills)
}
