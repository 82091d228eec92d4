//! Walks a scan's rows of MCUs down to a region's last, and decodes the blocks that the region needs.

use std::rc::Rc;

use super::bits::{Bits, Unstuffed};
use super::block::{read_ac, read_dc, skip_ac};
use super::header::{Component, Header};
use super::huffman::{AcTable, Recent, Symbols};
use super::kernels::Kernels;
use super::planes::{Plane, Planes};
use crate::transforms::raster::{Raster, Region, Size};

thread_local! {
    static DC_TABLES: Recent<Symbols> = const { Recent::new() };
    static AC_TABLES: Recent<AcTable> = const { Recent::new() };
}

/// How far a decoded region can be trusted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The pixels are libjpeg-turbo's.
    Exact,
    /// A block has coefficients that no image gives, and libjpeg-turbo's pixels for it depend on the processor.
    Overflowed,
    /// The data is damaged, and only the rows above `first_row` are decoded. That row is the same for any region.
    Damaged { first_row: usize },
}

/// What is needed to decode the blocks of one component.
struct ComponentDecoder {
    dc: Rc<Symbols>,
    ac: Rc<AcTable>,
    /// The rows and columns of its blocks in an MCU.
    blocks: Size,
    /// The first coefficient of its latest block.
    last_dc: i16,
}

impl ComponentDecoder {
    fn new(component: &Component, blocks: Size) -> Self {
        Self {
            dc: DC_TABLES.with(|tables| tables.get(component.dc, Symbols::of)),
            ac: AC_TABLES.with(|tables| tables.get(component.ac, AcTable::of)),
            blocks,
            last_dc: 0,
        }
    }
}

/// A place in a scan, between two MCUs.
struct Scan<'a> {
    header: &'a Header<'a>,
    data: &'a Unstuffed,
    bits: Bits<'a>,
    components: Vec<ComponentDecoder>,
    /// The number of the present restart interval.
    interval: usize,
    /// The number of MCUs that are left of the present restart interval.
    mcus_left: usize,
}

impl<'a> Scan<'a> {
    fn new(header: &'a Header, data: &'a Unstuffed) -> Self {
        let blocks = [header.sampling, Size::new(1, 1), Size::new(1, 1)];
        let components = header.components.iter().zip(blocks);
        Self {
            header,
            data,
            bits: data.bits_from(0),
            components: components
                .map(|(component, blocks)| ComponentDecoder::new(component, blocks))
                .collect(),
            interval: 0,
            mcus_left: header.interval,
        }
    }

    fn interval_end(&self) -> usize {
        self.data.interval_ends[self.interval]
    }

    /// Goes on to the next restart interval. Returns `None` unless the last one's data has been used up exactly.
    fn restart(&mut self) -> Option<()> {
        if self.bits.bytes_begun() != self.interval_end() {
            return None;
        }
        self.bits = self.data.bits_from(self.interval_end());
        (self.interval, self.mcus_left) = (self.interval + 1, self.header.interval);
        for component in &mut self.components {
            component.last_dc = 0;
        }
        Some(())
    }

    /// Reads a row of MCUs, and puts the blocks that `planes` need there. Returns `None` for damaged data.
    #[inline(always)]
    fn read_row(&mut self, row: usize, planes: &mut [Plane]) -> Option<()> {
        for column in 0..self.header.mcus().width {
            if self.mcus_left == 0 {
                self.restart()?;
            }
            self.mcus_left -= 1;
            self.read_mcu(row, column, planes)?;
        }
        (self.bits.bytes_begun() <= self.interval_end()).then_some(())
    }

    #[inline(always)]
    fn read_mcu(&mut self, mcu_row: usize, mcu_column: usize, planes: &mut [Plane]) -> Option<()> {
        // A copy stays in registers.
        let mut bits = self.bits;
        for (component, plane) in self.components.iter_mut().zip(planes) {
            let Size { height, width } = component.blocks;
            for number in 0..height * width {
                // The width is 1 or 2.
                let row = mcu_row * height + (number >> (width - 1));
                let column = mcu_column * width + (number & (width - 1));
                component.last_dc = component.last_dc.wrapping_add(read_dc(&mut bits, &component.dc)?);
                if let Some(block) = plane.target(row, column) {
                    block[0] = component.last_dc;
                    read_ac(&mut bits, &component.ac, block)?;
                } else {
                    skip_ac(&mut bits, &component.ac)?;
                }
            }
        }
        self.bits = bits;
        Some(())
    }
}

/// Decodes `region` into `raster`, which has the image's size. The region must have pixels, all within the image.
pub(super) fn decode(
    kernels: impl Kernels,
    header: &Header,
    region: &Region,
    raster: &mut Raster,
) -> Outcome {
    let (Size { height, width }, pixels) = (header.size, raster.bytes_mut().as_chunks_mut().0);
    let data = Unstuffed::of(header.data);
    let (mut scan, mut planes) = (Scan::new(header, &data), Planes::new(header, region));
    // The number of rows of pixels that the MCUs so far determine.
    let mut ready = 0;
    let mut all_fit = true;
    for mcu_row in 0..header.mcus().height {
        if ready >= region.rows.end {
            break;
        }
        let read = kernels.run(
            #[inline(always)]
            || scan.read_row(mcu_row, &mut planes.planes),
        );
        if read.is_none() {
            return Outcome::Damaged { first_row: ready };
        }
        all_fit &= kernels.run(
            #[inline(always)]
            || planes.transform(kernels, mcu_row),
        );
        let (start, end) = (ready, (mcu_row + 1) * 8 * header.sampling.height);
        // Where chroma has half the rows, an MCU's last row of pixels needs the MCU below.
        ready = if end >= height { height } else { end + 1 - header.sampling.height };
        kernels.run(
            #[inline(always)]
            || {
                for row in start.max(region.rows.start)..ready.min(region.rows.end) {
                    planes.write_row(kernels, row, &mut pixels[row * width..][..width]);
                }
            },
        );
    }
    if ready == height && scan.bits.bytes_begun() != scan.interval_end() {
        return Outcome::Damaged { first_row: height };
    }
    if all_fit { Outcome::Exact } else { Outcome::Overflowed }
}
