//! Parts of a Snappy stream, which the library decompresses only as a whole.

/// The number of bytes that Snappy compresses at a time.
const PIECE: usize = 1 << 16;

/// A literal, or a copy of earlier bytes.
struct Element {
    /// The number of bytes that it stands for.
    len: usize,
    /// How far back the copied bytes lie, or 0 for a literal.
    back: usize,
    /// Where the next element starts. A literal's bytes end there.
    end: usize,
}

/// The offset of the first element. Before it comes the decompressed length, seven bits to a byte.
fn first_element(stream: &[u8]) -> Option<usize> {
    Some(1 + stream.iter().position(|byte| byte & 0x80 == 0)?)
}

fn element(stream: &[u8], at: usize) -> Option<Element> {
    let number = |len: usize| {
        let bytes = stream.get(at + 1..at + 1 + len)?;
        Some(bytes.iter().rev().fold(0, |number, &byte| number << 8 | usize::from(byte)))
    };
    let tag = usize::from(*stream.get(at)?);
    let (len, stored, back) = match (tag & 3, tag >> 2) {
        (0, short @ ..60) => (short + 1, short + 1, 0),
        (0, long) => number(long - 59).map(|len| (len + 1, long - 59 + len + 1, 0))?,
        (1, bits) => (4 + (bits & 7), 1, (bits >> 3) << 8 | number(1)?),
        (2, bits) => (bits + 1, 2, number(2)?),
        (_, bits) => (bits + 1, 4, number(4)?),
    };
    Some(Element { len, back, end: at + 1 + stored })
}

/// The offsets, decompressed and as stored, at which pieces start that decompress on their own, and then the
/// ends. A piece starts only where no later copy reaches back past it.
pub(super) fn cuts(stream: &[u8]) -> Option<Vec<(usize, usize)>> {
    let (mut plain, mut at) = (0usize, first_element(stream)?);
    let mut cuts = vec![(plain, at)];
    while at < stream.len() {
        let Element { len, back, end } = element(stream, at)?;
        let source = plain.checked_sub(back)?;
        while cuts.pop_if(|cut| cut.0 > source).is_some() {}
        (plain, at) = (plain + len, end);
        if plain % PIECE == 0 || at == stream.len() {
            cuts.push((plain, at));
        }
    }
    Some(cuts)
}

/// The first `wanted` bytes, of a stream that may be cut short after them.
pub(super) fn decompress_start(stream: &[u8], wanted: usize) -> Option<Vec<u8>> {
    let (mut plain, mut at) = (Vec::new(), first_element(stream)?);
    while plain.len() < wanted {
        let Element { len, back, end } = element(stream, at)?;
        let taken = len.min(wanted - plain.len());
        if back == 0 {
            plain.extend_from_slice(stream.get(end.checked_sub(len)?..)?.get(..taken)?);
        } else {
            let source = plain.len().checked_sub(back)?;
            for from in source..source + taken {
                plain.push(plain[from]);
            }
        }
        at = end;
    }
    Some(plain)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_decompress_alone_unless_a_copy_reaches_across_them() {
        let plain: Vec<_> = (0..300_000u64).map(|at| (at * at / 977 % 251) as u8).collect();
        let stream = snap::raw::Encoder::new().compress_vec(&plain).unwrap();
        let found = cuts(&stream).unwrap();
        assert_eq!(found.len(), plain.len().div_ceil(PIECE) + 1);
        for [(start, from), (end, to)] in found.array_windows().copied() {
            let mut piece = Vec::new();
            prost::encoding::encode_varint((end - start) as u64, &mut piece);
            piece.extend(&stream[from..to]);
            assert_eq!(snap::raw::Decoder::new().decompress_vec(&piece).unwrap(), plain[start..end]);
        }
        // A literal of one whole piece, and then a copy of four bytes from one byte back.
        let crossing = [&[0x84, 0x80, 0x04, 61 << 2, 0xFF, 0xFF][..], &[7; PIECE], &[1, 1]].concat();
        assert_eq!(cuts(&crossing).unwrap(), [(0, 3), (PIECE + 4, crossing.len())]);
    }

    #[test]
    fn the_start_of_a_stream_decompresses_without_the_rest() {
        let plain: Vec<_> = (0..100_000u64).map(|at| (at * at / 977 % 251) as u8).collect();
        let stream = snap::raw::Encoder::new().compress_vec(&plain).unwrap();
        assert_eq!(decompress_start(&stream[..6000], 5000).unwrap(), plain[..5000]);
        assert_eq!(decompress_start(&stream[..100], 5000), None);
    }
}
