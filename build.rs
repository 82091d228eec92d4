//! Generates the bridge's gRPC code. protox parses the file, so no `protoc` is needed.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto/bridge.proto");
    #[cfg(feature = "bridge")]
    tonic_prost_build::configure().bytes(".").compile_fds(protox::compile(["bridge.proto"], ["proto"])?)?;
    Ok(())
}
