//! The headers of an ordinary JPEG. Whatever libjpeg would refuse, warn of or have to guess is refused here.

use super::bits::coded_data;
use super::huffman::Definition;
use crate::transforms::jpeg::frame::Frame;
use crate::transforms::jpeg::markers::{
    self, ADOBE, BASELINE, COMMENT, EXTENDED, HUFFMAN_TABLES, JFIF, LAST_APPLICATION, QUANTISATION_TABLES,
    RESTART_INTERVAL, START_OF_IMAGE, START_OF_SCAN,
};
use crate::transforms::raster::Size;

/// The longest side that libjpeg accepts.
const LONGEST_SIDE: usize = 65500;

/// The tables of Y, Cb or Cr.
#[derive(Clone, Copy)]
pub(super) struct Component<'a> {
    /// 64 steps of one or two bytes.
    pub quantisation: &'a [u8],
    pub dc: Definition<'a>,
    pub ac: Definition<'a>,
}

/// All that is needed to decode a file. Its blocks come in MCUs (minimum coded units), each of which has the luma
/// blocks of a small rectangle, and then one block each of Cb and Cr.
pub(super) struct Header<'a> {
    pub size: Size,
    /// The rows and columns of luma blocks in an MCU, 1 or 2 each.
    pub sampling: Size,
    /// Y alone, or Y, Cb and Cr.
    pub components: Vec<Component<'a>>,
    /// The number of MCUs between two restart markers, or of all MCUs if there are no such markers.
    pub interval: usize,
    /// The coded data, without the image's end marker.
    pub data: &'a [u8],
}

/// The tables that a file has defined so far, by their numbers.
#[derive(Default)]
struct Tables<'a> {
    quantisation: [Option<&'a [u8]>; 4],
    /// The DC tables, and the AC tables.
    huffman: [[Option<Definition<'a>>; 4]; 2],
    restart_interval: u16,
}

fn nibbles(byte: u8) -> (usize, usize) {
    (usize::from(byte >> 4), usize::from(byte & 15))
}

impl<'a> Tables<'a> {
    fn add_quantisation(&mut self, mut content: &'a [u8]) -> Option<()> {
        while let Some(&name) = content.split_off_first() {
            let (precision @ 0..=1, number) = nibbles(name) else { return None };
            *self.quantisation.get_mut(number)? = Some(content.split_off(..64 << precision)?);
        }
        Some(())
    }

    fn add_huffman(&mut self, mut content: &'a [u8]) -> Option<()> {
        while let Some(&name) = content.split_off_first() {
            let (class, number) = nibbles(name);
            let counts = content.split_off(..16)?.first_chunk()?;
            let count @ 0..=256 = counts.iter().copied().map(usize::from).sum() else { return None };
            let symbols = content.split_off(..count)?;
            *self.huffman.get_mut(class)?.get_mut(number)? = Some(Definition { counts, symbols });
        }
        Some(())
    }

    /// The components of a scan, if it has all coefficients of all the frame's components, in their order.
    fn components(&self, frame: Frame, scan: &[u8]) -> Option<Vec<Component<'a>>> {
        let [count, choices @ .., 0, 63, 0] = scan else { return None };
        if usize::from(*count) != frame.components.len() || choices.len() != 2 * frame.components.len() {
            return None;
        }
        let component = |(&[name, _, quantisation], &[chosen, tables]): (&[u8; 3], &[u8; 2])| {
            let (dc, ac) = nibbles(tables);
            let (dc, ac) = ((*self.huffman[0].get(dc)?)?, (*self.huffman[1].get(ac)?)?);
            let quantisation = (*self.quantisation.get(usize::from(quantisation))?)?;
            let is_sound = dc.is_sound() && ac.is_sound() && dc.symbols.iter().all(|&size| size < 16);
            (name == chosen && is_sound).then_some(Component { quantisation, dc, ac })
        };
        frame.components.iter().zip(choices.as_chunks().0).map(component).collect()
    }
}

/// The luma blocks in an MCU, if the frame is grey, or YCbCr with a usual sampling.
fn sampling(frame: Frame) -> Option<Size> {
    match *frame.components {
        // The factors of a single component mean nothing.
        [_] => Some(Size::new(1, 1)),
        [[b'R', ..], [b'G', ..], [b'B', ..]] => None,
        [[y, factors @ (0x11 | 0x12 | 0x21 | 0x22), _], [cb, 0x11, _], [cr, 0x11, _]] => {
            let (across, down) = nibbles(factors);
            (y != cb && y != cr && cb != cr).then_some(Size::new(down, across))
        }
        _ => None,
    }
}

impl<'a> Header<'a> {
    /// Reads a file's headers and finds the end of its coded data. Returns `None` unless it is an ordinary JPEG.
    pub fn of(bytes: &'a [u8]) -> Option<Self> {
        if !bytes.starts_with(&[0xFF, START_OF_IMAGE]) {
            return None;
        }
        let (mut tables, mut frame, mut end, mut is_ycbcr) = (Tables::default(), None, 2, true);
        for segment in markers::segments(bytes) {
            let is_padding = bytes[end..segment.place.start].iter().all(|&byte| byte == 0xFF);
            let length = bytes.get(segment.place.start + 2..)?.first_chunk()?;
            if !is_padding || u16::from_be_bytes(*length) < 2 {
                return None;
            }
            end = segment.place.end;
            let content = segment.content;
            match segment.marker {
                BASELINE | EXTENDED if frame.is_none() && content.first() == Some(&8) => {
                    frame = Some(Frame::of(bytes)?);
                }
                QUANTISATION_TABLES => tables.add_quantisation(content)?,
                HUFFMAN_TABLES => tables.add_huffman(content)?,
                RESTART_INTERVAL => tables.restart_interval = u16::from_be_bytes(content.try_into().ok()?),
                ADOBE if content.starts_with(b"Adobe") => is_ycbcr &= *content.get(11)? == 1,
                JFIF..=LAST_APPLICATION | COMMENT => {}
                START_OF_SCAN if is_ycbcr || frame?.components.len() == 1 => {
                    return Self::of_scan(frame?, &tables, content, &bytes[end..]);
                }
                _ => return None,
            }
        }
        None
    }

    fn of_scan(frame: Frame, tables: &Tables<'a>, scan: &[u8], rest: &'a [u8]) -> Option<Self> {
        let size = frame.size.checked().ok().filter(|size| size.height.max(size.width) <= LONGEST_SIDE)?;
        let (sampling, components) = (sampling(frame)?, tables.components(frame, scan)?);
        let mut header = Self { size, sampling, components, interval: 0, data: &[] };
        let mcus = header.mcus().height * header.mcus().width;
        header.interval = if tables.restart_interval == 0 { mcus } else { tables.restart_interval.into() };
        header.data = coded_data(rest, (mcus - 1) / header.interval)?;
        // A block takes two bits or more, so a small file cannot claim much memory.
        let blocks = mcus * (sampling.height * sampling.width + header.components.len() - 1);
        (blocks / 4 <= header.data.len()).then_some(header)
    }

    /// The number of rows and columns of MCUs.
    pub fn mcus(&self) -> Size {
        let Self { size, sampling, .. } = self;
        Size::new(size.height.div_ceil(8 * sampling.height), size.width.div_ceil(8 * sampling.width))
    }
}
