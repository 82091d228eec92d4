//! The header of a PPM, PGM, PBM or grey PFM image.

use std::str::FromStr;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PnmKind {
    Bits,
    Grey { white: u16 },
    Colour { white: u16 },
    Floats { is_big_endian: bool },
}

pub(crate) struct Pnm<'a> {
    pub kind: PnmKind,
    pub is_text: bool,
    pub height: usize,
    pub width: usize,
    /// The byte between the header and `body`.
    separator: u8,
    pub body: &'a [u8],
}

/// What is left of a header, or of pixels in text.
pub(crate) struct PnmTokens<'a>(pub &'a [u8]);

fn is_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t'..=b'\r')
}

impl<'a> PnmTokens<'a> {
    pub fn take_while(&mut self, belongs: impl Fn(u8) -> bool) -> &'a [u8] {
        let taken;
        (taken, self.0) = self.0.split_at(self.0.iter().take_while(|&&byte| belongs(byte)).count());
        taken
    }

    pub fn skip_comment(&mut self) -> bool {
        self.0.starts_with(b"#") && !self.take_while(|byte| byte != b'\n' && byte != b'\r').is_empty()
    }

    pub fn skip_spaces(&mut self) {
        while !self.take_while(is_space).is_empty() || self.skip_comment() {}
    }

    pub fn number<T: FromStr>(&mut self) -> Option<T> {
        self.skip_spaces();
        str::from_utf8(self.take_while(|byte| !is_space(byte) && byte != b'#')).ok()?.parse().ok()
    }

    /// Reads one bit. Bits need no space between them.
    pub fn bit(&mut self) -> Option<u16> {
        self.skip_spaces();
        let digit = self.0.split_off_first()?;
        matches!(digit, b'0' | b'1').then(|| (digit - b'0').into())
    }
}

/// Whether `bytes` are such an image. Other text can start like the header, so what follows it must fit too.
pub(crate) fn is_image(bytes: &[u8]) -> bool {
    let Some(image) = Pnm::open(bytes) else { return false };
    if image.is_text {
        let mut words = PnmTokens(image.body);
        words.skip_spaces();
        let start = words.0.iter().take(64).take_while(|&&byte| byte != b'#');
        return !words.0.is_empty() && start.copied().all(|byte| byte.is_ascii_digit() || is_space(byte));
    }
    let spare = image.body.len().checked_sub(image.row_bytes().saturating_mul(image.height));
    matches!(image.separator, b'\n' | b'\r') || matches!(spare, Some(0 | 1))
}

impl<'a> Pnm<'a> {
    pub fn open(bytes: &'a [u8]) -> Option<Self> {
        let [b'P', magic, b' ' | b'\t'..=b'\r', rest @ ..] = bytes else { return None };
        let mut words = PnmTokens(rest);
        let (width, height): (u32, u32) = (words.number()?, words.number()?);
        let kind = match magic {
            b'1' | b'4' => PnmKind::Bits,
            b'2' | b'5' => PnmKind::Grey { white: words.number().filter(|&white| white > 0)? },
            b'3' | b'6' => PnmKind::Colour { white: words.number().filter(|&white| white > 0)? },
            b'f' => PnmKind::Floats { is_big_endian: words.number::<f64>()? > 0.0 },
            _ => return None,
        };
        words.skip_comment();
        let (&separator, body) = words.0.split_first()?;
        let (height, width) = (height as usize, width as usize);
        Some(Self { kind, is_text: matches!(magic, b'1'..=b'3'), height, width, separator, body })
    }

    pub fn row_bytes(&self) -> usize {
        let sample_bytes = |white| if white > 255 { 2 } else { 1 };
        match self.kind {
            PnmKind::Bits => self.width.div_ceil(8),
            PnmKind::Grey { white } => self.width * sample_bytes(white),
            PnmKind::Colour { white } => self.width * 3 * sample_bytes(white),
            PnmKind::Floats { .. } => self.width * 4,
        }
    }
}
