//! The decoder against itself, on files of random coefficients. The Python tests compare it with Pillow.

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;

use super::kernels::{Kernels, Portable};
use super::{Outcome, PlainJpeg, scan};
use crate::transforms::Encoded;
use crate::transforms::raster::{Pixel, Raster, Region, Size};

/// The number of codes of each length. Some are longer than any table's index.
const DC_COUNTS: [u8; 16] = [0, 1, 2, 1, 1, 0, 0, 0, 0, 0, 1, 1, 0, 0, 0, 1];
const AC_COUNTS: [u8; 16] = [0, 2, 1, 3, 3, 2, 4, 3, 5, 5, 4, 4, 0, 0, 1, 125];

/// The sampling factors of the components of each kind of ordinary file.
const KINDS: [&[u8]; 5] =
    [&[0x11], &[0x11; 3], &[0x21, 0x11, 0x11], &[0x12, 0x11, 0x11], &[0x22, 0x11, 0x11]];

fn ac_symbols() -> Vec<u8> {
    let mut symbols: Vec<u8> = (0..=255).filter(|symbol| (1..=10).contains(&(symbol & 15))).collect();
    symbols.sort_by_key(|symbol| (symbol >> 4) + (symbol & 15));
    symbols.splice(3..3, [0x00, 0xF0]);
    symbols
}

/// Appends the `number`th code of a table, and then `size` random bits.
fn put_code(bits: &mut Vec<bool>, counts: [u8; 16], number: usize, size: u8, random: &mut Pcg64) {
    let mut lengths = (1..).zip(counts).flat_map(|(length, count)| vec![length; count.into()]);
    let code: u32 = lengths.by_ref().take(number).map(|length| 1 << (16 - length)).sum();
    bits.extend((0..lengths.next().unwrap()).map(|bit| code << bit & 0x8000 != 0));
    bits.extend((0..size).map(|_| random.random::<bool>()));
}

fn put_block(bits: &mut Vec<bool>, symbols: &[u8], random: &mut Pcg64) {
    let size = random.random_range(0..8);
    put_code(bits, DC_COUNTS, size.into(), size, random);
    let (mut next, may_end_early) = (1, random.random::<bool>());
    while next < 64 {
        let choices = if random.random_ratio(1, 20) { symbols.len() } else { 12 };
        let number = random.random_range(0..choices);
        let (run, size) = (symbols[number] >> 4, symbols[number] & 15);
        let is_end = symbols[number] == 0;
        if next + run < 64 && size < 9 && (may_end_early || !is_end) {
            put_code(bits, AC_COUNTS, number, size, random);
            next = if is_end { 64 } else { next + run + 1 };
        }
    }
}

fn segment(marker: u8, content: &[u8]) -> Vec<u8> {
    [&[0xFF, marker][..], &(content.len() as u16 + 2).to_be_bytes(), content].concat()
}

/// A file with a restart marker after every `interval` MCUs, unless that is zero.
fn file(size: Size, factors: &[u8], interval: u8, random: &mut Pcg64) -> Vec<u8> {
    let (count, symbols) = (factors.len() as u8, ac_symbols());
    let (mut frame, mut scan) = (vec![8, 0, size.height as u8, 0, size.width as u8, count], vec![count]);
    for (name, &factors) in (1..).zip(factors) {
        frame.extend([name, factors, 0]);
        scan.extend([name, 0]);
    }
    scan.extend([0, 63, 0]);
    let mut bytes = vec![0xFF, 0xD8];
    bytes.extend(segment(0xDB, &[&[0][..], &[2; 64]].concat()));
    bytes.extend(segment(0xC0, &frame));
    bytes.extend(segment(0xC4, &[&[0][..], &DC_COUNTS, &[0, 1, 2, 3, 4, 5, 6, 7]].concat()));
    bytes.extend(segment(0xC4, &[&[0x10][..], &AC_COUNTS, &symbols].concat()));
    bytes.extend(segment(0xDD, &[0, interval]));
    bytes.extend(segment(0xDA, &scan));

    let (across, down) = (usize::from(factors[0] >> 4), usize::from(factors[0] & 15));
    let mcus = size.width.div_ceil(8 * across) * size.height.div_ceil(8 * down);
    let interval = if interval == 0 { mcus } else { interval.into() };
    for start in (0..mcus).step_by(interval) {
        let mut bits = Vec::new();
        for _ in 0..interval.min(mcus - start) * (across * down + factors.len() - 1) {
            put_block(&mut bits, &symbols, random);
        }
        bits.resize(bits.len().next_multiple_of(8), true);
        for byte in bits.chunks(8).map(|bits| bits.iter().fold(0, |byte, &bit| byte << 1 | u8::from(bit))) {
            bytes.push(byte);
            bytes.extend((byte == 0xFF).then_some(0));
        }
        bytes
            .extend([0xFF, if start + interval < mcus { 0xD0 + (start / interval % 8) as u8 } else { 0xD9 }]);
    }
    bytes
}

fn random_file(random: &mut Pcg64) -> Vec<u8> {
    let size = Size::new(random.random_range(1..60), random.random_range(1..60));
    file(size, KINDS[random.random_range(0..KINDS.len())], random.random_range(0..3), random)
}

fn random_region(size: Size, random: &mut Pcg64) -> Region {
    let [rows, columns] = [size.height, size.width].map(|len| {
        let start = random.random_range(0..len);
        start..random.random_range(start + 1..=len)
    });
    Region { rows, columns }
}

/// The pixels of `region`. The raster is then wiped, as the next one may get its buffer.
fn pixels_of(mut raster: Raster, region: &Region) -> Vec<Pixel> {
    let width = raster.size().width;
    let rows = raster.bytes_mut().as_chunks().0.chunks(width).take(region.rows.end).skip(region.rows.start);
    let pixels = rows.flat_map(|row| &row[region.columns.clone()]).copied().collect();
    raster.bytes_mut().fill(77);
    pixels
}

#[test]
fn a_region_has_the_pixels_of_the_whole_image() {
    let random = &mut Pcg64::seed_from_u64(0);
    for _ in 0..100 {
        let bytes = random_file(random);
        let jpeg = PlainJpeg::open(&bytes).unwrap();
        for _ in 0..10 {
            let region = random_region(jpeg.size(), random);
            let expected = pixels_of(jpeg.decode(&Region::whole(jpeg.size())).unwrap(), &region);
            assert!(pixels_of(jpeg.decode(&region).unwrap(), &region) == expected, "{region:?}");
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[test]
fn avx2_converts_every_chroma_as_the_portable_code_does() {
    let Some(avx2) = pulp::x86::V3::try_new() else { return };
    let cr: [u8; 256] = std::array::from_fn(|value| value as u8);
    for (luma, cb) in [0, 128, 255].into_iter().flat_map(|luma| cr.map(|cb| ([luma; 256], [cb; 256]))) {
        let (mut fast, mut portable) = ([[0; 4]; 256], [[0; 4]; 256]);
        avx2.to_rgb([&luma, &cb, &cr], &mut fast);
        Portable.to_rgb([&luma, &cb, &cr], &mut portable);
        assert_eq!(fast, portable);
    }
}

#[test]
fn changed_bytes_give_the_same_pixels_whatever_the_region_and_the_processor() {
    let random = &mut Pcg64::seed_from_u64(0);
    let (mut overflowed, mut damaged) = (0, 0);
    for _ in 0..200 {
        let sound = random_file(random);
        for _ in 0..20 {
            let mut bytes = sound.clone();
            for _ in 0..random.random_range(1..4) {
                bytes[random.random_range(0..sound.len())] = random.random();
            }
            let Some(jpeg) = PlainJpeg::open(&bytes) else { continue };
            let (whole, region) = (Region::whole(jpeg.size()), random_region(jpeg.size(), random));
            let mut portable = Raster::new(jpeg.size());
            let outcome = scan::decode(Portable, &jpeg.0, &whole, &mut portable);
            assert_eq!(jpeg.decode_leniently(&whole).1, outcome);
            assert_eq!(jpeg.decode(&whole).is_some(), outcome == Outcome::Exact);
            overflowed += usize::from(outcome == Outcome::Overflowed);
            damaged += usize::from(matches!(outcome, Outcome::Damaged { .. }));

            let end = if let Outcome::Damaged { first_row } = outcome { first_row } else { whole.rows.end };
            let above = Region { rows: region.rows.start..region.rows.end.min(end), ..region.clone() };
            assert!(pixels_of(portable, &above) == pixels_of(jpeg.decode_leniently(&region).0, &above));
            let decoded =
                |part| Some(pixels_of(Encoded::open(&bytes, false).ok()?.decode(part).ok()?, &region));
            if let Some(expected) = decoded(&whole) {
                assert!(decoded(&region) == Some(expected), "{region:?}");
            }
        }
    }
    assert!(overflowed > 0 && damaged > 0);
}

#[test]
fn a_file_must_reach_its_end_marker_and_may_go_on_after_it() {
    let bytes = file(Size::new(20, 40), KINDS[4], 2, &mut Pcg64::seed_from_u64(0));
    assert!((0..bytes.len()).all(|len| PlainJpeg::open(&bytes[..len]).is_none()));
    assert!(PlainJpeg::open(&[&bytes[..], b"\xFF\xC0 and more"].concat()).is_some());
}

#[test]
fn data_that_ends_early_gives_only_the_rows_above() {
    let bytes = file(Size::new(64, 16), KINDS[0], 0, &mut Pcg64::seed_from_u64(0));
    let bytes = [&bytes[..bytes.len() - 100], b"\0\xFF\xD9"].concat();
    let jpeg = PlainJpeg::open(&bytes).unwrap();
    assert!(jpeg.decode(&Region { rows: 0..8, columns: 0..16 }).is_some());
    assert!(jpeg.decode(&Region { rows: 63..64, columns: 0..1 }).is_none());
}

#[test]
fn a_small_file_cannot_claim_a_large_image() {
    let mut bytes = file(Size::new(8, 8), KINDS[0], 0, &mut Pcg64::seed_from_u64(0));
    let frame = bytes.windows(2).position(|marker| marker == [0xFF, 0xC0]).unwrap();
    bytes[frame + 5..frame + 9].fill(0x20);
    assert!(PlainJpeg::open(&bytes).is_none());
}

#[test]
fn other_colours_and_metadata_that_pillow_fails_on_are_refused() {
    let bytes = file(Size::new(8, 8), KINDS[1], 0, &mut Pcg64::seed_from_u64(0));
    let opens_with = |marker, content: &[u8]| {
        PlainJpeg::open(&[&bytes[..2], &segment(marker, content), &bytes[2..]].concat()).is_some()
    };
    assert!(opens_with(0xEE, b"Adobe\0\x64\0\0\0\0\x01"));
    assert!(!opens_with(0xEE, b"Adobe\0\x64\0\0\0\0\0"));
    assert!(!opens_with(0xE0, b"JFIF\0"));
    assert!(!opens_with(0xE1, b"Exif\0\0II*\0\x08\0\0\0\x01\0\x1A\x01\x01\0\x01\0\0\0\x48\0\0\0"));
    assert!(!opens_with(0xE2, b"ICC_PROFILE\0"));
    assert!(!opens_with(0xE2, b"MPF\0"));
    assert!(opens_with(0xED, b"Photoshop 3.0\x008BIM\x04\x04\0\0\0\0\0\x01a\0"));
    assert!(!opens_with(0xED, b"Photoshop 3.0\x008BIM\x04\x04"));
}
