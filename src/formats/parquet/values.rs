//! A leaf's values, brought to the type that they are read as.

use parquet::data_type::{AsBytes, Int96};

use super::scalar::{DAY, Leaf, Scalar};

/// The Julian day of 1 January 1970.
const EPOCH_DAY: i128 = 2_440_588;
/// The most bytes in a decimal that is read. Arrow's widest have half as many.
const MAX_DECIMAL_BYTES: usize = 64;

/// Values that are not null, one after another.
#[derive(Default)]
pub(super) struct LeafValues {
    pub bytes: Vec<u8>,
    /// Where each value ends, if their widths vary.
    pub ends: Vec<usize>,
    /// The indices of the values that do not fit their type, in rising order. Zeros stand in for them.
    pub unfit: Vec<usize>,
}

impl LeafValues {
    /// The value at `place`. `width` is 0 if the widths vary.
    pub fn get(&self, place: usize, width: usize) -> &[u8] {
        if width > 0 {
            return &self.bytes[place * width..][..width];
        }
        &self.bytes[place.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[place]]
    }

    /// The bytes of memory that the values take.
    pub fn memory(&self) -> usize {
        self.bytes.capacity() + size_of::<usize>() * (self.ends.capacity() + self.unfit.capacity())
    }

    pub fn add_plain<T: bytemuck::NoUninit>(&mut self, values: &[T]) {
        self.bytes.extend_from_slice(bytemuck::cast_slice(values));
    }

    pub fn add_integers<T: bytemuck::NoUninit + Into<i64>>(&mut self, leaf: &Leaf, values: &[T]) {
        let (width, numbers) = (leaf.read_as.width(), values.iter().map(|&value| value.into()));
        self.bytes.reserve_exact(width * values.len());
        match (leaf.stored, leaf.read_as) {
            (Scalar::Decimal { .. }, _) => {
                for number in numbers {
                    self.add(decimal(leaf, &number.to_be_bytes()));
                }
            }
            (Scalar::Time { nanoseconds: from, .. }, Scalar::Time { nanoseconds: to, .. })
                if leaf.stored != leaf.read_as =>
            {
                for number in numbers {
                    self.add(number.checked_mul(from / to).map(i64::to_ne_bytes));
                }
            }
            // Narrow integers are stored in 32 bits.
            _ if width == 1 => self.bytes.extend(numbers.map(|number| number as u8)),
            _ if width == 2 => self.bytes.extend(numbers.flat_map(|number| (number as u16).to_ne_bytes())),
            _ => self.add_plain(values),
        }
    }

    /// Adds timestamps of a day and its nanoseconds, as nanoseconds since 1970.
    pub fn add_instants(&mut self, values: &[Int96]) {
        self.bytes.reserve_exact(size_of::<i64>() * values.len());
        for value in values {
            let [low, high, day] = [0, 1, 2].map(|word| value.data()[word]);
            let since_midnight = i64::from(high.cast_signed()) << 32 | i64::from(low);
            let instant = (i128::from(day) - EPOCH_DAY) * i128::from(DAY) + i128::from(since_midnight);
            self.add(i64::try_from(instant).ok().map(i64::to_ne_bytes));
        }
    }

    pub fn add_strings(&mut self, leaf: &Leaf, values: &[impl AsBytes]) {
        let strings = values.iter().map(AsBytes::as_bytes);
        if let Scalar::Decimal { .. } = leaf.stored {
            self.bytes.reserve_exact(leaf.read_as.width() * values.len());
            for string in strings {
                self.add(decimal(leaf, string));
            }
            return;
        }
        let has_ends = leaf.read_as.width() == 0;
        self.bytes.reserve_exact(strings.clone().map(<[u8]>::len).sum());
        self.ends.reserve_exact(if has_ends { values.len() } else { 0 });
        for string in strings {
            self.bytes.extend_from_slice(string);
            if has_ends {
                self.ends.push(self.bytes.len());
            }
        }
    }

    fn add(&mut self, value: Option<[u8; 8]>) {
        if value.is_none() {
            self.unfit.push(self.bytes.len() / 8);
        }
        self.bytes.extend(value.unwrap_or_default());
    }
}

/// A decimal as an `i64` if its column has only whole numbers, and otherwise as the nearest `f64`. `unscaled`
/// is a big-endian two's complement.
fn decimal(leaf: &Leaf, unscaled: &[u8]) -> Option<[u8; 8]> {
    let Scalar::Decimal { scale } = leaf.stored else { return None };
    let is_negative = *unscaled.first()? >= 0x80;
    let small = unscaled
        .iter()
        .try_fold(-i64::from(is_negative), |number, &byte| Some(number.checked_mul(256)? + i64::from(byte)));
    if leaf.read_as == (Scalar::Decimal { scale: 0 }) {
        return small.map(i64::to_ne_bytes);
    }
    let number = match small {
        // Both are exact as floats, so their quotient is rounded only once.
        Some(small) if small.unsigned_abs() < 1 << 53 && scale <= 22 => {
            small as f64 / 10u128.pow(scale as u32) as f64
        }
        _ if unscaled.len() > MAX_DECIMAL_BYTES => return None,
        _ => format!("{}e-{scale}", in_digits(unscaled, is_negative)).parse().ok()?,
    };
    Some(f64::to_ne_bytes(number))
}

/// A big-endian two's complement of any length, as text.
fn in_digits(number: &[u8], is_negative: bool) -> String {
    // The lowest digit comes first.
    let mut digits = vec![0];
    let mut multiply_and_add = |factor: u32, mut carry: u32| {
        for digit in &mut digits {
            carry += *digit * factor;
            (*digit, carry) = (carry % 10, carry / 10);
        }
        while carry > 0 {
            digits.push(carry % 10);
            carry /= 10;
        }
    };
    for &byte in number {
        multiply_and_add(256, u32::from(if is_negative { !byte } else { byte }));
    }
    multiply_and_add(1, u32::from(is_negative));
    let digits = digits.iter().rev().map(|&digit| char::from(b'0' + digit as u8));
    is_negative.then_some('-').into_iter().chain(digits).collect()
}
