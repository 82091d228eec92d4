//! What turns text into ids: Hugging Face's crate where it agrees with the user's own tokenizer, and otherwise that.

use tokenizers::{EncodeOptions, Token};

use super::checked::Checked;
use super::units::Units;
use crate::error::{Error, ErrorKind, Result, catch_panic};

/// The numbers of units, and of documents in each, that the two tokenizers are compared on.
const SAMPLED_UNITS: usize = 4;
const SAMPLED_DOCUMENTS: usize = 4;
/// The most bytes of a document that they are compared on.
const SAMPLED_BYTES: usize = 1024;

/// Is given each text's ids, or why it has none.
pub type Encoded<'a> = dyn FnMut(Result<&[u32], String>) -> Result<()> + 'a;

type Warn<'a> = dyn Fn(&str) -> Result<()> + Sync + 'a;

/// A tokenizer that several threads may use at once.
pub trait Encoder: Sync {
    /// Calls `take` once for each of `texts`, in order.
    fn encode(&self, texts: &[&str], take: &mut Encoded<'_>) -> Result<()>;
}

/// The user's tokenizer. It has a `definition`, an `own` encoder, or both.
#[derive(Default)]
pub struct Tokenizer<'a> {
    /// The contents of its `tokenizer.json`.
    pub definition: Option<&'a str>,
    /// Whether a special token's spelling in a text is tokenised as ordinary text.
    pub splits_special_tokens: bool,
    /// The object that has the last word on the ids.
    pub own: Option<&'a dyn Encoder>,
    /// Texts that the two are compared on, besides some documents.
    pub probes: &'a [String],
    /// Is told why, if `own` has to do all the work. Its error ends the work.
    pub warn: Option<&'a Warn<'a>>,
}

pub(super) struct Native {
    tokenizer: tokenizers::Tokenizer,
    options: EncodeOptions,
}

/// The encoder that is used.
pub(super) enum Chosen<'a> {
    Native(Native),
    Checked(Checked<'a>),
    Own(&'a dyn Encoder),
}

impl Chosen<'_> {
    pub fn encoder(&self) -> &dyn Encoder {
        match self {
            Self::Native(native) => native,
            Self::Checked(checked) => checked,
            Self::Own(own) => *own,
        }
    }

    /// The suffix of its pieces, which another's must not be taken for.
    pub fn suffix(&self) -> &'static str {
        match self {
            Self::Native(_) => "unchecked",
            Self::Checked(_) => "rust",
            Self::Own(_) => "own",
        }
    }
}

impl Encoder for Native {
    fn encode(&self, texts: &[&str], take: &mut Encoded<'_>) -> Result<()> {
        let (mut tokens, mut ids) = (Vec::new(), Vec::new());
        for text in texts {
            tokens.clear();
            let encoded = catch_panic(|| self.tokenizer.encode_into(text, &self.options, &mut tokens));
            let encoded = encoded.and_then(|encoded| encoded.map_err(|cause| cause.to_string()));
            ids.clear();
            ids.extend(tokens.iter().copied().map(Token::id));
            take(encoded.map(|()| &ids[..]).map_err(|cause| format!("it cannot be tokenised ({cause})")))?;
        }
        Ok(())
    }
}

/// The ids of each text, or `None` where it has none.
pub(super) fn ids_of(encoder: &dyn Encoder, texts: &[String]) -> Result<Vec<Option<Vec<u32>>>> {
    let mut all = Vec::new();
    encoder.encode(&Vec::from_iter(texts.iter().map(String::as_str)), &mut |ids| {
        all.push(ids.ok().map(Vec::from));
        Ok(())
    })?;
    Ok(all)
}

impl<'a> Tokenizer<'a> {
    fn load(&self, definition: &str) -> Result<Native, String> {
        let loaded = catch_panic(|| tokenizers::from_str(definition))?;
        let options = EncodeOptions::default().with_encode_special_tokens(self.splits_special_tokens);
        let options = options.without_padding().without_truncation();
        Ok(Native { tokenizer: loaded.map_err(|cause| cause.to_string())?, options })
    }

    /// The probes, and the starts of some documents from all over the files.
    fn samples(&self, units: &Units) -> Result<Vec<String>> {
        let mut samples = self.probes.to_vec();
        for unit in units.units.iter().step_by(units.units.len().div_ceil(SAMPLED_UNITS)) {
            let mut left = SAMPLED_DOCUMENTS;
            let read = units.read((unit, 0), &mut None, &mut |line| {
                if let Some((_, Ok(text))) = line {
                    samples.push(text[..text.floor_char_boundary(SAMPLED_BYTES)].to_owned());
                    left -= 1;
                }
                if left == 0 { Err(Error::new(ErrorKind::Interrupted, "there are enough")) } else { Ok(()) }
            });
            if left > 0 {
                read?;
            }
        }
        Ok(samples)
    }

    /// Every process that has the same files makes the same choice.
    pub(super) fn choose(&self, units: &Units) -> Result<Chosen<'a>> {
        let (definition, own) = match (self.definition, self.own) {
            (Some(definition), Some(own)) => (definition, own),
            (None, Some(own)) => return Ok(Chosen::Own(own)),
            (definition, None) => {
                let refused = |cause| Error::invalid(format_args!("the tokenizer cannot be loaded: {cause}"));
                return self.load(definition.unwrap_or_default()).map(Chosen::Native).map_err(refused);
            }
        };
        let (native, expected) = std::thread::scope(|scope| {
            let loading = scope.spawn(|| self.load(definition));
            let expected = self.samples(units).and_then(|samples| Ok((ids_of(own, &samples)?, samples)));
            (loading.join().expect("a panic in loading is caught"), expected)
        });
        let (expected, samples) = expected?;
        let problem = match native {
            Ok(native) => match ids_of(&native, &samples)?.iter().zip(&expected).position(|(a, b)| a != b) {
                None => return Ok(Chosen::Checked(Checked::new(native, own))),
                Some(place) => format!("gives other ids for {:.60}", format!("{:?}", samples[place])),
            },
            Err(cause) => format!("cannot load it ({})", cause.split(": ").next().unwrap_or_default()),
        };
        if let Some(warn) = self.warn {
            warn(&format!(
                "your tokenizer is used as it is, which is slower, since ringfeed's engine {problem}"
            ))?;
        }
        Ok(Chosen::Own(own))
    }
}
