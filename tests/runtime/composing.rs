//! Subsets, and joined, mixed and mapped data sets.

use ringfeed::{
    BoxError, Concat, Dataset, Layout, Loader, LoaderBuilder, Map, Mix, MixOptions, OnError, Subset,
};

use crate::support::*;

fn options() -> LoaderBuilder {
    Loader::builder().batch_size(4).workers(2)
}

/// The index that each sample of an epoch has in its own `Numbers`.
fn values(loader: &mut Loader) -> Vec<u32> {
    let batches = Vec::from_iter(loader.epoch().map(Result::unwrap));
    batches.iter().flat_map(|batch| batch.slice::<u32>("value").unwrap().iter().step_by(6)).copied().collect()
}

/// The odd numbers below 20, then the numbers below 5 plus 100.
fn mixture(first: Numbers) -> Result<impl Dataset + Send, BoxError> {
    let shifted = Map::new(numbers(5), first.layout(), |input, output| {
        assert_eq!(input.slice::<u64>("seed")?, [output.seed()]);
        output.view_mut::<u32>("value")?.assign(&input.view::<u32>("value")?.mapv(|value| value + 100));
        Ok(output.set("seed", input.slice::<u64>("seed")?)?)
    })?;
    let odd = Subset::new(first, (1..20).step_by(2))?;
    let parts: [Box<dyn Dataset + Send>; 4] =
        [Box::new(numbers(0)), Box::new(odd), Box::new(numbers(0)), Box::new(shifted)];
    Ok(Concat::new(parts)?)
}

/// Three numbers below 90 for each of those from 100 to below 104.
fn three_to_one(seed: u64) -> Result<impl Dataset + Send, BoxError> {
    let sources = [Subset::new(numbers(90), 0..90)?, Subset::new(numbers(104), 100..104)?];
    let mix = Mix::new(sources, &MixOptions { weights: Some(vec![3.0, 1.0]), len: Some(40), seed })?;
    assert_eq!(mix.passes(), [1.0 / 3.0, 2.5]);
    Ok(Map::new(mix, numbers(0).layout(), |input, output| {
        output.set("value", input.slice::<u32>("value")?)?;
        Ok(output.set("seed", &[output.seed()])?)
    })?)
}

tests!(
    fn a_shuffled_mix_keeps_its_proportions_and_goes_through_each_source_over_the_epochs() {
        let options = options().shuffle(true);
        let mut loader = options.clone().open_with(three_to_one, 0).unwrap();
        let mut all = values(&mut loader);
        loader.epoch().next().unwrap().unwrap();
        let state = loader.state();
        kill_own("rf:prefetch-0");
        let rest = values(&mut loader);
        let mut again = options.clone().workers(0).open(three_to_one(0).unwrap()).unwrap();
        assert_eq!(values(&mut again), all);
        all.extend([values(&mut again), values(&mut again)].concat());
        assert_eq!(rest, all[44..80]);

        assert!(all.chunks(4).all(|batch| batch.iter().filter(|&&value| value >= 100).count() == 1));
        let (mut large, small): (Vec<u32>, Vec<u32>) = all.iter().partition(|&&value| value < 100);
        large.sort_unstable();
        assert_eq!(large, Vec::from_iter(0..90));
        assert!(small.as_chunks::<4>().0.iter().all(|pass| (100..104).all(|value| pass.contains(&value))));

        let resumed = |seed| options.clone().resume(state.clone()).open(three_to_one(seed).unwrap());
        assert_eq!(values(&mut resumed(0).unwrap()), rest);
        assert!(resumed(1).unwrap_err().to_string().contains("have changed since it was saved"));
    }

    fn a_composed_data_set_gives_its_parts_samples_whatever_is_killed_or_resumed() {
        let expected = Vec::from_iter((1..20).step_by(2).chain(100..105));
        assert_eq!(values(&mut options().open(mixture(numbers(20)).unwrap()).unwrap()), expected);

        let options = options().shuffle(true);
        let shuffled = values(&mut options.clone().workers(0).open(mixture(numbers(20)).unwrap()).unwrap());
        assert_ne!(shuffled, expected);
        let mut loader = options.open_with(|len| mixture(numbers(len)), 20).unwrap();
        loader.epoch().next().unwrap().unwrap();
        let state = loader.state();
        kill_own("rf:prefetch-0");
        assert_eq!(values(&mut loader), shuffled[4..]);
        let mut resumed = options.workers(3).resume(state).open(mixture(numbers(20)).unwrap()).unwrap();
        assert_eq!(values(&mut resumed), shuffled[4..]);
    }

    fn a_bad_sample_is_named_and_its_substitute_comes_from_the_subset() {
        let torn = || hooked(100, |index| if index == 50 { Err("torn".into()) } else { Ok(()) });
        let subset = || Subset::new(torn(), 48..56).unwrap();
        let error = options().open(subset()).unwrap().epoch().next().unwrap().unwrap_err();
        assert!(error.to_string().starts_with("sample 2 (cats/50.jpg) failed: torn"), "{error}");
        let mut loader = options().shuffle(true).on_error(OnError::Skip(1)).open(subset()).unwrap();
        for _ in 0..5 {
            let values = values(&mut loader);
            assert!(values.len() == 8 && values.iter().all(|value| (48..56).contains(value) && *value != 50));
        }
    }

    fn a_state_is_refused_for_another_subset_or_other_parts() {
        let subset = |start| Box::new(Subset::new(numbers(20), start..start + 8).unwrap());
        let joined = |first| Box::new(Concat::new([numbers(first), numbers(8 - first)]).unwrap());
        let pairs: [[Box<dyn Dataset + Send>; 2]; 2] = [[subset(0), subset(1)], [joined(3), joined(4)]];
        for [saved, other] in pairs {
            let state = options().workers(0).open(saved).unwrap().state();
            let error = options().resume(state).open(other).unwrap_err();
            assert!(error.to_string().contains("have changed since it was saved"), "{error}");
        }
    }

    fn a_subset_that_differs_in_the_supervisor_is_refused() {
        let make = |pid| Ok(Subset::new(numbers(20), if pid == std::process::id() { 0..8 } else { 1..9 })?);
        let error =
            options().open_with(make, std::process::id()).unwrap().epoch().next().unwrap().unwrap_err();
        assert!(error.to_string().starts_with("`make` must give the same data each time"), "{error}");
    }

    fn parts_that_do_not_fit_are_refused_with_the_reason() {
        let error = Subset::new(numbers(5), 3..).err().unwrap().to_string();
        assert_eq!(error, "the subset has index 5, but the data set has 5 samples");
        let error = Concat::new([numbers(5), Numbers { width: 8, ..numbers(5) }]).err().unwrap().to_string();
        assert!(error.contains("part 1 has `value: u32[2, 4], seed: u64[]`"), "{error}");
        let error = Mix::new([numbers(5), Numbers { width: 8, ..numbers(5) }], &MixOptions::default()).err();
        assert!(error.unwrap().to_string().contains("different layouts"));
        assert!(Concat::<Numbers>::new([]).err().unwrap().to_string().contains("no data sets"));
        let idle = Map::new(numbers(5), Layout::new().field::<u8>("x", &[]), |_, _| Ok(())).unwrap();
        let error = options().open(idle).unwrap().epoch().next().unwrap().unwrap_err();
        assert!(error.to_string().contains("`x` was not written"), "{error}");
    }
);
