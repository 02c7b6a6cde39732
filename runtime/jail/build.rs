//! Builds what `dago-run` carries inside, the shim and the compiled seccomp profiles.

#[path = "src/seccomp/compile.rs"]
mod seccomp;

use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

fn main() -> Result<()> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    for input in ["../../shim", "../sys", "../wire", "../../seccomp-profiles", "../../Cargo.toml"] {
        println!("cargo::rerun-if-changed={input}");
    }
    for name in ["default", "strict"] {
        let profile = format!("../../seccomp-profiles/{name}.json");
        let filter = seccomp::compile(&fs::read_to_string(&profile)?).context(profile)?;
        fs::write(out.join(format!("{name}.bpf")), filter)?;
    }
    build_shim(&out)
}

/// The shim needs other compiler flags than its dependent, so it gets a cargo of its own.
fn build_shim(out: &Path) -> Result<()> {
    let target = env::var("TARGET")?;
    let folder = env::var_os("DAGO_SHIM_TARGET_DIR").map_or(out.join("shim"), PathBuf::from);
    let status = Command::new(env::var("CARGO")?)
        .args(["build", "--locked", "--package=dago-shim", "--profile=shim", "--target", &target])
        .arg("--target-dir")
        .arg(&folder)
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .env_remove("CARGO_BUILD_BUILD_DIR")
        .status()?;
    ensure!(status.success(), "the shim did not build; it needs a static C library (libc6-dev)");
    let (shim, mut hasher) =
        (fs::read(folder.join(target).join("shim/dago-shim"))?, DefaultHasher::new());
    hasher.write(&shim);
    println!("cargo::rustc-env=DAGO_SHIM_HASH={:016x}", hasher.finish());
    Ok(fs::write(out.join("dago-shim"), shim)?)
}
