//! Padded fields, `bool`, partial writes and untyped views.

use ringfeed::ndarray::{Array2, Array3, arr1};
use ringfeed::{
    Batch, BoxError, DType, Dataset, Emitter, Layout, Loader, LoaderBuilder, OnError, Preprocess, Sample,
    SharedTensor, Tensor,
};

use crate::support::*;

const PAD: i32 = -77;

fn length_of(index: usize) -> usize {
    index * 7 % 11
}

/// Sample `i` has `length_of(i)` tokens and as many frames. Its hook runs between the two.
struct Sentences(Numbers);

impl Dataset for Sentences {
    fn len(&self) -> usize {
        self.0.len
    }

    fn layout(&self) -> Layout {
        Layout::new()
            .padded_field::<i32>("tokens", &[12], PAD)
            .field::<bool>("is_odd", &[])
            .padded_field::<f32>("frames", &[10, 3], 0.5)
            .padded_field::<bool>("mask", &[10], false)
    }

    fn read(&self, index: usize, sample: &mut Sample<'_>) -> Result<(), BoxError> {
        let length = length_of(index);
        sample.set("tokens", &Vec::from_iter((0..length).map(|step| (100 * index + step) as i32)))?;
        (self.0.hook)(index)?;
        sample.resize("frames", length)?;
        // The other two columns stay zero.
        sample.view_mut::<f32>("frames")?.outer_iter_mut().for_each(|mut frame| frame[1] = index as f32);
        sample.set("mask", &vec![true; length])?;
        Ok(sample.set("is_odd", &[index % 2 == 1])?)
    }
}

impl Preprocess for Sentences {
    type Item = Vec<usize>;

    fn layout(&self) -> Layout {
        Dataset::layout(self)
    }

    fn process(&self, indices: Vec<usize>, samples: &mut Emitter<'_>) -> Result<(), BoxError> {
        indices.into_iter().try_for_each(|index| self.read(index, &mut samples.push()?))
    }
}

/// Checks every value of a batch that should hold these samples.
#[track_caller]
fn assert_holds(batch: &Batch, indices: &[usize]) {
    let lengths = Vec::from_iter(indices.iter().map(|&index| length_of(index)));
    let (rows, longest) = (indices.len(), lengths.iter().copied().max().unwrap_or(0));
    let tokens = Array2::from_shape_fn((rows, longest), |(row, step)| {
        if step < lengths[row] { (100 * indices[row] + step) as i32 } else { PAD }
    });
    let frames = Array3::from_shape_fn((rows, longest, 3), |(row, step, column)| match column {
        _ if step >= lengths[row] => 0.5,
        1 => indices[row] as f32,
        _ => 0.0,
    });
    assert_eq!(batch.view::<i32>("tokens").unwrap(), tokens.view().into_dyn());
    assert_eq!(batch.view::<f32>("frames").unwrap(), frames.into_dyn());
    assert_eq!(batch.view::<bool>("mask").unwrap(), tokens.mapv(|token| token != PAD).into_dyn());
    assert_eq!(batch.slice::<bool>("is_odd").unwrap(), Vec::from_iter(indices.iter().map(|i| i % 2 == 1)));
    assert_eq!([batch.lengths("tokens").unwrap(), batch.lengths("frames").unwrap()], [&lengths; 2]);
}

/// The indices of an epoch's batches, whose values are checked.
fn checked_epoch(loader: &mut Loader) -> Vec<Vec<usize>> {
    let check = |batch: Batch| {
        let indices = Vec::from_iter(batch.indices().iter().map(|&index| index as usize));
        assert_holds(&batch, &indices);
        indices
    };
    loader.epoch().map(Result::unwrap).map(check).collect()
}

fn options() -> LoaderBuilder {
    Loader::builder().batch_size(3).shuffle(true).workers(2)
}

/// One sample, which `write` writes.
struct Single(Layout, fn(&mut Sample<'_>) -> ringfeed::Result<()>);

impl Dataset for Single {
    fn len(&self) -> usize {
        1
    }

    fn layout(&self) -> Layout {
        self.0.clone()
    }

    fn read(&self, _: usize, sample: &mut Sample<'_>) -> Result<(), BoxError> {
        Ok((self.1)(sample)?)
    }
}

fn only_batch(data: Single) -> ringfeed::Result<Batch> {
    Loader::builder().workers(0).open(data)?.epoch().next().unwrap()
}

tests!(
    fn a_batch_is_padded_to_its_longest_sample_whatever_is_killed() {
        let expected = checked_epoch(&mut options().workers(0).open(Sentences(numbers(100))).unwrap());
        let reads = Counter::new();
        let dying = hooked(100, move |_| {
            if reads.bump() % 40 == 17 {
                nix::sys::signal::raise(nix::sys::signal::Signal::SIGKILL)?;
            }
            Ok(())
        });
        let mut loader = options().open(Sentences(dying)).unwrap();
        assert_eq!(checked_epoch(&mut loader), expected);
        assert!(loader.restarts() >= 2);
        let mut loader = options().open_with(|len| Ok(Sentences(numbers(len))), 100).unwrap();
        assert_eq!(checked_epoch(&mut loader), expected);
        // Samples 0 and 11 have no tokens, and each is a batch of its own here.
        checked_epoch(&mut options().batch_size(1).open(Sentences(numbers(12))).unwrap());
    }

    fn a_skipped_sample_leaves_no_trace_in_a_padded_batch() {
        for shuffle in [false, true] {
            let torn = hooked(30, |index| if length_of(index) > 7 { Err("torn".into()) } else { Ok(()) });
            let options = options().shuffle(shuffle).on_error(OnError::Skip(30));
            let indices = checked_epoch(&mut options.open(Sentences(torn)).unwrap()).concat();
            assert!(indices.iter().all(|&index| length_of(index) <= 7));
            assert_eq!(indices.len(), if shuffle { 30 } else { 22 });
        }
    }

    fn a_streams_batch_is_padded_after_it_has_grown() {
        let items = [vec![1], vec![2, 3, 4, 5, 6, 7, 8], vec![], vec![9, 11], Vec::from_iter(20..50)];
        let stream = Loader::builder().batch_size(2).workers(1).stream(items.clone(), Sentences(numbers(0)));
        let batches: Vec<_> = stream.unwrap().map(Result::unwrap).collect();
        assert_eq!(batches.len(), 3);
        for (batch, items) in batches.iter().zip(items.chunks(2)) {
            assert_holds(batch, &items.concat());
        }
    }

    fn a_partial_write_leaves_zeros_and_never_an_earlier_batch() {
        struct OneHot;
        impl Dataset for OneHot {
            fn len(&self) -> usize {
                50
            }

            fn layout(&self) -> Layout {
                Layout::new().field::<u16>("x", &[50])
            }

            fn read(&self, index: usize, sample: &mut Sample<'_>) -> Result<(), BoxError> {
                sample.slice_mut::<u16>("x")?[index] += 1;
                sample.view_mut::<u16>("x")?[index] += 1;
                Ok(())
            }
        }
        for batch in options().workers(1).prefetch(1).open(OneHot).unwrap().epoch() {
            let mut batch = batch.unwrap();
            let hot = |(row, column)| 2 * u16::from(batch.indices()[row] == column as u64);
            assert_eq!(
                batch.view::<u16>("x").unwrap(),
                Array2::from_shape_fn((batch.len(), 50), hot).into_dyn()
            );
            batch.slice_mut::<u16>("x").unwrap().fill(999);
        }
    }

    fn resizing_keeps_what_was_written_and_adds_zeros() {
        let batch = only_batch(Single(Layout::new().padded_field::<u8>("x", &[9], 255), |sample| {
            sample.set("x", &[1u8, 2, 3, 4])?;
            sample.resize("x", 2)?;
            sample.resize("x", 3)
        }));
        assert_eq!(batch.unwrap().slice::<u8>("x").unwrap(), [1, 2, 0]);
    }

    fn an_untyped_view_has_the_type_the_shape_and_the_bytes() {
        let mut loader = options().shuffle(false).open(Sentences(numbers(3))).unwrap();
        let batch = loader.epoch().next().unwrap().unwrap();
        let fields = Vec::from_iter(batch.fields().map(|field| (field.name(), field.dtype(), field.shape())));
        let expected = [
            ("tokens", DType::I32, vec![3, 7]),
            ("is_odd", DType::Bool, vec![3]),
            ("frames", DType::F32, vec![3, 7, 3]),
            ("mask", DType::Bool, vec![3, 7]),
        ];
        assert_eq!(fields, expected);
        let (tokens, is_odd) = (batch.field("tokens").unwrap(), batch.field("is_odd").unwrap());
        assert_eq!(tokens.bytes(), bytemuck::cast_slice::<i32, u8>(batch.slice("tokens").unwrap()));
        assert_eq!((is_odd.bytes(), is_odd.lengths()), (&[0, 1, 0][..], None));
        assert!(batch.field("odd").unwrap_err().to_string().contains("no field `odd`"));
        assert!(batch.lengths("is_odd").unwrap_err().to_string().contains("fixed shape"));
    }

    fn owned_and_shared_tensors_hold_only_valid_bools() {
        let flags = arr1(&[true, false]);
        assert_eq!(Tensor::from(flags.clone()).to_array::<bool>().unwrap(), flags.into_dyn());
        assert!(Tensor::from_bytes(DType::Bool, &[2], vec![1, 2]).is_err());
        let name = format!("flags-{}", std::process::id());
        let shared = SharedTensor::<bool>::open_or_create(&name, &[2], |mut flags| {
            flags[1] = true;
            Ok(())
        });
        assert_eq!(shared.unwrap().as_slice(), [false, true]);
    }

    fn a_misused_padded_field_is_an_error_that_says_why() {
        let layout = Layout::new().padded_field::<u8>("x", &[3, 2], 0).field::<u8>("y", &[]);
        let error =
            |layout: &Layout, write| only_batch(Single(layout.clone(), write)).unwrap_err().to_string();
        assert!(
            error(&layout, |sample| sample.set("x", &[0u8; 8])).contains("length 4, and the layout allows 3")
        );
        assert!(error(&layout, |sample| sample.resize("x", usize::MAX)).contains("the layout allows 3"));
        assert!(
            error(&layout, |sample| sample.set("x", &[0u8; 3])).contains("a multiple of 2 elements, not 3")
        );
        assert!(
            error(&layout, |sample| sample.slice_mut::<u8>("x").map(drop)).contains("call `resize` first")
        );
        assert!(error(&layout, |sample| sample.view::<u8>("x").map(drop)).contains("`x` was not written"));
        assert!(error(&layout, |sample| sample.resize("y", 1)).contains("fixed shape"));
        for shape in [&[][..], &[4, 0]] {
            let layout = Layout::new().padded_field::<u8>("x", shape, 0);
            assert!(error(&layout, |_| Ok(())).contains("greatest length"));
        }
    }
);
