//! A `Source` on a web server. The Python tests have the other stores, and the failures.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};

use nix::sys::signal::{Signal, kill};
use ringfeed::{DType, Loader, Source, Storage};

use crate::support::*;

const TOKENS: u32 = 100_000;

fn tokens() -> Vec<u8> {
    (0..TOKENS).flat_map(u32::to_le_bytes).collect()
}

/// Answers one request for the tokens.
fn answer(mut connection: TcpStream, content: &[u8], is_down: bool) -> std::io::Result<()> {
    let lines = BufReader::new(&connection).lines().map_while(Result::ok);
    let lines = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
    let range = lines.iter().find_map(|line| line.strip_prefix("range: bytes=")?.split_once('-'));
    let (len, range) =
        (content.len(), range.map(|(first, last)| [first, last].map(|end| end.parse::<usize>().unwrap())));
    let (status, length, body) = match range {
        _ if is_down => ("503 Busy".to_owned(), 0, &[][..]),
        Some([first, last]) => (
            format!("206 Part\r\ncontent-range: bytes {first}-{last}/{len}"),
            last + 1 - first,
            &content[first..=last],
        ),
        None => ("200 OK".to_owned(), len, &[][..]),
    };
    write!(
        connection,
        "HTTP/1.1 {status}\r\netag: 1\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n"
    )?;
    connection.write_all(body)
}

tests!(
    fn a_loader_forks_after_a_remote_opening_and_outlasts_an_outage_with_the_local_batches() {
        let (folder, listener) = (tempfile::tempdir().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
        let (local, outage) = (folder.path().join("tokens"), folder.path().join("outage"));
        std::fs::write(&local, tokens()).unwrap();
        // A name is looked up on a thread, which must be gone before the fork.
        let url = format!("http://localhost:{}/tokens", listener.local_addr().unwrap().port());
        let server = fork(|| {
            let content = tokens();
            listener
                .incoming()
                .for_each(|connection| _ = answer(connection.unwrap(), &content, outage.exists()));
        });
        let open = |path: &str| {
            let storage = Storage::new().cache(folder.path()).cache_bytes(1 << 20);
            let storage = storage.retry_for(std::time::Duration::from_millis(100));
            let source = Source::tokens([path], DType::U32, 1000, 1000).storage(storage).open().unwrap();
            Loader::builder().batch_size(10).shuffle(true).workers(2).open(source).unwrap()
        };
        let all = |loader: &mut Loader| -> Vec<_> {
            loader.epoch().map(|batch| batch.unwrap().slice::<i64>("tokens").unwrap().to_vec()).collect()
        };
        let expected = all(&mut open(local.to_str().unwrap()));

        let storage = Storage::new()
            .cache(folder.path().join("other"))
            .retry_for(std::time::Duration::from_millis(100));
        let source = Source::tokens([&url], DType::U32, 1000, 1000)
            .storage(storage.cache_bytes(1 << 20))
            .open()
            .unwrap();
        std::fs::write(&outage, "").unwrap();
        let options =
            Loader::builder().batch_size(10).shuffle(true).workers(2).on_error(ringfeed::OnError::Skip(100));
        let mut failing = options.clone().open(source.clone()).unwrap();
        let error = failing.epoch().next().unwrap().unwrap_err();
        assert_eq!(error.raw_os_error(), Some(libc::ETIMEDOUT), "{error}");
        let state = failing.state();
        drop(failing);
        std::fs::remove_file(&outage).unwrap();
        assert_eq!(all(&mut options.resume(state).open(source).unwrap()), expected);
        assert_eq!(all(&mut open(&url)), expected);
        kill(server, Signal::SIGKILL).unwrap();
        wait(server);
    }
);
