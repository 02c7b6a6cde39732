//! Links the two programs statically, so that they start sooner, and a wheel or `--bootstrap` can take
//! them to any Linux. A package can't ask Cargo for that, so the linker is given stand-ins for the
//! shared libraries.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    let folder = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it")).join("static");
    fs::create_dir_all(&folder)?;
    let system = "-l:libc.a -l:libm.a -l:libgcc_eh.a -l:libgcc.a";
    for name in ["c", "m", "gcc_s"] {
        fs::write(folder.join(format!("lib{name}.so")), format!("GROUP({system})"))?;
    }
    fs::write(folder.join("libseccomp.so"), "INPUT(-l:libseccomp.a)")?;
    println!("cargo::rustc-link-arg-bins=-L{}", folder.display());
    println!("cargo::rustc-link-arg-bins=-static-pie");
    // Packed relocations make a start quicker, but an older C library would not apply them.
    if env::var("HOST") == env::var("TARGET") && glibc_version() >= Some(vec![2, 36]) {
        println!("cargo::rustc-link-arg-bins=-Wl,-z,pack-relative-relocs");
    }
    Ok(())
}

fn glibc_version() -> Option<Vec<u32>> {
    let said = Command::new("getconf").arg("GNU_LIBC_VERSION").output().ok()?.stdout;
    let version = str::from_utf8(&said).ok()?.trim().strip_prefix("glibc ")?;
    version.split('.').map(|part| part.parse().ok()).collect()
}
