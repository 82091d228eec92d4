//! What must hold for any ops. The Python tests compare the pixels with Pillow's and torchvision's.

use rand::{Rng, SeedableRng};
use rand_pcg::Pcg64Mcg;

use super::lanes::{LANE_LIMIT, MAX_LANES};
use super::{needed_region, render, render_from};
use crate::transforms::{Backend, Border, Filter, Op, Raster, Region, SampleLayout, Size, Warp};

const FILTERS: [Filter; 4] = [Filter::Nearest, Filter::Bilinear, Filter::Bicubic, Filter::Lanczos];
const BACKENDS: [Backend; 2] = [Backend::Pillow, Backend::Tensor];
const BORDERS: [Border; 4] =
    [Border::Constant([9, 99, 199]), Border::Edge, Border::Reflect, Border::Symmetric];

/// Seeded choices of images and ops.
struct Choices(Pcg64Mcg);

impl Choices {
    fn below(&mut self, end: usize) -> usize {
        self.0.next_u32() as usize % end
    }

    fn between(&mut self, low: f64, high: f64) -> f64 {
        low + (high - low) * f64::from(self.0.next_u32()) / f64::from(u32::MAX)
    }

    fn one_of<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())]
    }

    fn size(&mut self) -> Size {
        let ends = [self.one_of(&[3, 20, 70, 70]), self.one_of(&[3, 20, 70, 150])];
        Size::new(1 + self.below(ends[0]), 1 + self.below(ends[1]))
    }

    fn image(&mut self, size: Size) -> Raster {
        let mut raster = Raster::new(size);
        self.0.fill_bytes(raster.bytes_mut());
        raster
    }

    fn geometry(&mut self, input: Size) -> Op {
        match self.below(7) {
            0 | 1 => {
                let (top, left) = (self.below(input.height), self.below(input.width));
                let size = Size::new(1 + self.below(input.height - top), 1 + self.below(input.width - left));
                Op::Crop { corner: (top as isize, left as isize), size, border: self.one_of(&BORDERS) }
            }
            2 => {
                let corner = (self.below(40) as isize - 20, self.below(40) as isize - 20);
                Op::Crop { corner, size: self.size(), border: self.one_of(&BORDERS) }
            }
            3 => Op::FlipHorizontally,
            4 => Op::FlipVertically,
            _ => Op::Resize { size: self.size(), filter: self.one_of(&FILTERS) },
        }
    }

    fn curve(&mut self) -> Op {
        match self.below(8) {
            0 => Op::Brightness(self.between(0.0, 2.0), self.one_of(&BACKENDS)),
            1 => Op::Contrast(self.between(0.0, 2.0), self.one_of(&BACKENDS)),
            2 => Op::Posterize(self.below(9) as u8),
            3 => Op::Solarize(self.between(0.0, 257.0)),
            4 => Op::Invert,
            5 => Op::Autocontrast(self.one_of(&BACKENDS)),
            6 => Op::Equalize,
            _ => Op::Lookup(Box::new([[0; 256]; 3].map(|table| table.map(|_| self.below(256) as u8)))),
        }
    }

    fn warp(&mut self) -> Warp {
        let (shear, depth) = (self.one_of(&[0.0, 1.0, 1.0]), self.one_of(&[0.0, 0.0, 0.01]));
        let matrix =
            [1.5, shear, 30.0, shear, 1.5, 30.0, depth, depth].map(|limit| self.between(-limit / 4.0, limit));
        Warp { size: self.size(), matrix, filter: self.one_of(&FILTERS), fill: Some([1, 2, 3]) }
    }

    fn any_op(&mut self, input: Size) -> Op {
        let (factor, backend) = (self.between(0.0, 2.0), self.one_of(&BACKENDS));
        match self.below(12) {
            0 => Op::Transpose,
            1 | 2 => Op::Warp(self.warp(), backend),
            3 => Op::Grey(backend),
            4 => Op::Saturation(factor, backend),
            5 => Op::Hue(factor / 2.0 - 0.5, backend),
            6 => Op::Sharpness(factor, backend),
            7 => {
                let [height, width] =
                    [input.height, input.width].map(|side| 2 * self.below(side.min(12)) + 1);
                Op::Blur { kernel: Size::new(height, width), sigma: factor as f32 + 0.1 }
            }
            8 => Op::Mix(vec![(0.3, vec![]), (0.7, vec![self.curve(), Op::FlipVertically])]),
            9 => self.curve(),
            _ => self.geometry(input),
        }
    }
}

/// Calls `check` with many images, each with ops of one family or of all.
fn for_many_plans(check: impl Fn(&mut Choices, &Raster, &[Op])) {
    for seed in 0..1500 {
        let mut choices = Choices(Pcg64Mcg::seed_from_u64(seed));
        let (mut size, mut ops) = (choices.size(), Vec::new());
        let image = choices.image(size);
        for _ in 0..1 + choices.below(5) {
            let op = match seed % 5 {
                0 | 1 => choices.geometry(size),
                2 => choices.curve(),
                _ => choices.any_op(size),
            };
            size = op.size_after(size);
            ops.push(op);
        }
        check(&mut choices, &image, &ops);
    }
}

fn colours(raster: &Raster) -> (Size, Vec<u8>) {
    (raster.size(), raster.pixel_bytes(0..3))
}

fn with_lanes<T>(limit: usize, run: impl FnOnce() -> T) -> T {
    LANE_LIMIT.set(limit);
    let result = run();
    LANE_LIMIT.set(MAX_LANES);
    result
}

#[test]
fn fused_ops_give_what_they_give_one_by_one() {
    for_many_plans(|_, image, ops| {
        let copy = || render_from(image, &[]);
        let singly = ops.chunks(1).fold(copy(), render);
        assert_eq!(singly.size(), ops.iter().fold(image.size(), |size, op| op.size_after(size)));
        assert!(colours(&render(copy(), ops)) == colours(&singly), "{ops:?}");
        assert!(colours(&render_from(image, ops)) == colours(&singly), "{ops:?}");
    });
}

#[test]
fn nothing_outside_the_needed_region_or_in_the_fourth_byte_counts() {
    for_many_plans(|choices, image, ops| {
        let (region, mut partial) = (needed_region(image.size(), ops), choices.image(image.size()));
        for (to, from) in partial.rows_mut().skip(region.rows.start).zip(image.view().part(&region).rows()) {
            for (to, from) in to[region.columns.clone()].iter_mut().zip(from) {
                to[..3].copy_from_slice(&from[..3]);
            }
        }
        assert!(colours(&render(partial, ops)) == colours(&render_from(image, ops)), "{ops:?}");
    });
}

#[test]
fn the_needed_region_of_a_central_crop_after_a_resize_is_the_centre() {
    let ops = [
        Op::Resize { size: Size::new(50, 100), filter: Filter::Bilinear },
        Op::Crop { corner: (5, 30), size: Size::new(40, 40), border: Border::Edge },
    ];
    assert_eq!(needed_region(Size::new(100, 200), &ops), Region { rows: 9..91, columns: 59..141 });
}

#[test]
fn every_width_of_vector_gives_the_same_bits() {
    for_many_plans(|_, image, ops| {
        let widest = colours(&render_from(image, ops));
        for limit in [4, 8] {
            assert!(
                with_lanes(limit, || colours(&render_from(image, ops))) == widest,
                "{limit} lanes: {ops:?}"
            );
        }
    });
}

#[test]
fn every_layout_of_samples_gives_the_same_image() {
    let mut choices = Choices(Pcg64Mcg::seed_from_u64(0));
    for limit in [4, 8, 16].repeat(30) {
        let size = choices.size();
        let image = choices.image(size);
        let read = |samples: &[u8], layout| with_lanes(limit, || Raster::from_samples(size, samples, layout));
        let planes: Vec<_> = (0..3).flat_map(|channel| image.pixel_bytes(channel..channel + 1)).collect();
        assert!(colours(&read(&planes, SampleLayout::Planar)) == colours(&image));
        assert!(colours(&read(&image.pixel_bytes(0..3), SampleLayout::Interleaved)) == colours(&image));
        let grey = read(&image.pixel_bytes(0..1), SampleLayout::Grey);
        assert!((0..3).all(|channel| grey.pixel_bytes(channel..channel + 1) == image.pixel_bytes(0..1)));
    }
}

#[test]
fn ops_that_only_move_pixels_carry_the_fourth_byte() {
    let bytes: Vec<_> = (0..30 * 40).flat_map(|index| [index as u8; 4]).collect();
    let (size, matrix) = (Size::new(25, 33), [0.9, 0.3, -2.0, -0.3, 0.9, 4.0, 0.0, 0.0]);
    let warp = Warp { size, matrix, filter: Filter::Nearest, fill: None };
    let ops = [
        Op::Crop { corner: (-3, 5), size: Size::new(40, 40), border: Border::Reflect },
        Op::FlipHorizontally,
        Op::Resize { size, filter: Filter::Nearest },
        Op::Transpose,
        Op::Warp(warp.clone(), Backend::Pillow),
        Op::Warp(warp, Backend::Tensor),
    ];
    let mut raster = Raster::new(Size::new(30, 40));
    raster.bytes_mut().copy_from_slice(&bytes);
    let result = render(raster, &ops);
    assert_eq!(result.pixel_bytes(3..4), result.pixel_bytes(0..1));
}

#[test]
fn an_even_image_stays_even_however_far_it_is_scaled() {
    for (from, to) in [(Size::new(2, 5000), Size::new(3, 2)), (Size::new(5000, 1), Size::new(1, 300))] {
        let image = Raster::from_samples(from, &[201; 10_000], SampleLayout::Grey);
        for filter in FILTERS {
            let result = render_from(&image, &[Op::FlipHorizontally, Op::Resize { size: to, filter }]);
            assert!(result.pixel_bytes(0..3).iter().all(|&value| value == 201), "{from} to {to}, {filter:?}");
        }
    }
}

#[test]
fn no_number_makes_a_kernel_panic() {
    const ODD: [f64; 10] =
        [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, f64::MAX, -1e30, 1e-320, 4e4, -3e9, 0.0, -1.0];
    let mut choices = Choices(Pcg64Mcg::seed_from_u64(0));
    for _ in 0..500 {
        let (size, mut warp) = (choices.size(), choices.warp());
        for _ in 0..1 + choices.below(3) {
            warp.matrix[choices.below(8)] = choices.one_of(&ODD);
        }
        let (image, odd, backend) = (choices.image(size), choices.one_of(&ODD), choices.one_of(&BACKENDS));
        let factors = [Op::Brightness, Op::Contrast, Op::Saturation, Op::Hue, Op::Sharpness];
        let others = [
            Op::Warp(warp, backend),
            Op::Solarize(odd),
            Op::Blur { kernel: Size::new(5, 7), sigma: odd as f32 },
            Op::Mix(vec![(odd as f32, vec![])]),
        ];
        for op in factors.map(|op| op(odd, backend)).into_iter().chain(others) {
            assert_eq!(render_from(&image, std::slice::from_ref(&op)).size(), op.size_after(size));
        }
    }
}
