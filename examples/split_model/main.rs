//! Two parties train one model. Each has half of every image's pixels, and only the leader has the labels.
//!
//! `cargo run --release --features bridge --example split_model` runs both, and compares the result with
//! the same model trained in one process. With `leader|follower LISTEN PEER FOLDER ITERATIONS` it runs one
//! party, which can be killed and started again.

mod model;

use std::path::{Path, PathBuf};
use std::process::Command;

use model::{HIDDEN, Layer, accuracy, batch, digits, test_rows, train_top};
use ringfeed::ndarray::{Array2, Axis};
use ringfeed::{BoxError, Bridge, ErrorKind, Side};

const ITERATIONS: u64 = 3000;
const CHECKPOINT_EVERY: u64 = 250;

/// The leader's bottom and top, or the follower's bottom.
fn fresh(side: Side) -> Vec<Layer> {
    match side {
        Side::Leader => vec![Layer::new(32, HIDDEN, 1), Layer::new(2 * HIDDEN, 10, 2)],
        Side::Follower => vec![Layer::new(32, HIDDEN, 3)],
    }
}

fn checkpoint(folder: &Path, iterations: u64) -> PathBuf {
    folder.join(format!("{iterations}.json"))
}

fn load(folder: &Path, iterations: u64) -> Result<Vec<Layer>, BoxError> {
    Ok(serde_json::from_slice(&std::fs::read(checkpoint(folder, iterations))?)?)
}

/// One run, from the last checkpoint that both parties have.
fn train(bridge: &mut Bridge, side: Side, folder: &Path, iterations: u64) -> Result<(), BoxError> {
    let ([left, right], labels) = digits()?;
    let saved = folder
        .read_dir()?
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.strip_suffix(".json")?.parse().ok());
    let first = bridge.connect(&Vec::from_iter(saved))?;
    let mut layers = if first == 0 { fresh(side) } else { load(folder, first)? };
    println!("{side:?}: starting at iteration {first}");
    for iteration in first..iterations {
        let rows = batch(bridge.start()?);
        let pixels = if side == Side::Leader { &left } else { &right }.select(Axis(0), &rows);
        let own = layers[0].forward(&pixels);
        let gradient = if side == Side::Leader {
            let theirs: Array2<f32> = bridge.receive("activations")?.to_array()?.into_dimensionality()?;
            let [own, theirs] = train_top(&mut layers[1], [&own, &theirs], &labels.select(Axis(0), &rows));
            bridge.send("gradients", &theirs.into())?;
            own
        } else {
            bridge.send("activations", &own.into())?;
            bridge.receive("gradients")?.to_array()?.into_dimensionality()?
        };
        layers[0].backward(&pixels, &gradient);
        bridge.commit()?;
        if (iteration + 1) % CHECKPOINT_EVERY == 0 || iteration + 1 == iterations {
            std::fs::write(folder.join("partial"), serde_json::to_vec(&layers)?)?;
            std::fs::rename(folder.join("partial"), checkpoint(folder, iteration + 1))?;
        }
    }
    Ok(bridge.terminate()?)
}

fn party(side: Side, [listen, peer]: [&str; 2], folder: &Path, iterations: u64) -> Result<(), BoxError> {
    std::fs::create_dir_all(folder)?;
    let mut bridge = Bridge::builder(side, listen, peer, "digits").open()?;
    let can_resume =
        |error: &ringfeed::Error| matches!(error.kind(), ErrorKind::PeerRestarted | ErrorKind::PeerLost);
    loop {
        match train(&mut bridge, side, folder, iterations) {
            Err(error) if error.downcast_ref().is_some_and(can_resume) => eprintln!("{side:?}: {error}"),
            outcome => return outcome,
        }
    }
}

/// The same model in one process, with each half of the pixels times its weight.
fn alone(weights: [f32; 2]) -> Result<([Vec<Layer>; 2], f32), BoxError> {
    let (([left, right], labels), mut leader, mut follower) =
        (digits()?, fresh(Side::Leader), fresh(Side::Follower));
    let pixels =
        |rows: &[usize]| [left.select(Axis(0), rows) * weights[0], right.select(Axis(0), rows) * weights[1]];
    for rows in (0..ITERATIONS).map(batch) {
        let [left, right] = pixels(&rows);
        let outputs = [&leader[0].forward(&left), &follower[0].forward(&right)];
        let gradients = train_top(&mut leader[1], outputs, &labels.select(Axis(0), &rows));
        leader[0].backward(&left, &gradients[0]);
        follower[0].backward(&right, &gradients[1]);
    }
    let [left, right] = pixels(&test_rows());
    let score = accuracy(
        &leader[1],
        [&leader[0].forward(&left), &follower[0].forward(&right)],
        &labels.select(Axis(0), &test_rows()),
    );
    Ok(([leader, follower], score))
}

fn demonstrate() -> Result<(), BoxError> {
    let scratch = tempfile::tempdir()?;
    let [leader, follower] = ["leader", "follower"].map(|name| scratch.path().join(name));
    let free = [std::net::TcpListener::bind("127.0.0.1:0")?, std::net::TcpListener::bind("127.0.0.1:0")?];
    let [here, there] = [free[0].local_addr()?.to_string(), free[1].local_addr()?.to_string()];
    drop(free);
    let mut other = Command::new(std::env::current_exe()?)
        .args(["follower", &there, &here])
        .arg(&follower)
        .arg(ITERATIONS.to_string())
        .spawn()?;
    party(Side::Leader, [&here, &there], &leader, ITERATIONS)?;
    other.wait()?;

    let (layers, score) = alone([1.0, 1.0])?;
    if layers != [load(&leader, ITERATIONS)?, load(&follower, ITERATIONS)?] {
        return Err("the two parties' weights differ from those of one process".into());
    }
    println!("the two parties' weights equal those of one process");
    println!(
        "test accuracy: {score:.4} together, {:.4} with the left half, {:.4} with the right",
        alone([1.0, 0.0])?.1,
        alone([0.0, 1.0])?.1
    );
    Ok(())
}

fn main() -> Result<(), BoxError> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        [] => demonstrate(),
        ["leader", listen, peer, folder, count] => {
            party(Side::Leader, [listen, peer], folder.as_ref(), count.parse()?)
        }
        ["follower", listen, peer, folder, count] => {
            party(Side::Follower, [listen, peer], folder.as_ref(), count.parse()?)
        }
        _ => Err("give no arguments, or leader|follower LISTEN PEER FOLDER ITERATIONS".into()),
    }
}
