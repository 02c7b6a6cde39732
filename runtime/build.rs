//! Links `dago-run` statically, so that it starts sooner and `--bootstrap` can copy it to any Linux.
//! Cargo has no setting for one program of a package, so the linker is given stand-ins for the
//! shared libraries. `dago` gets only libseccomp in that way, so that a wheel needs none on the machine.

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
    let only_seccomp = folder.with_file_name("seccomp");
    fs::create_dir_all(&only_seccomp)?;
    for place in [&folder, &only_seccomp] {
        fs::write(place.join("libseccomp.so"), "INPUT(-l:libseccomp.a)")?;
    }
    println!("cargo::rustc-link-arg-bin=dago=-L{}", only_seccomp.display());
    println!("cargo::rustc-link-arg-bin=dago-run=-L{}", folder.display());
    println!("cargo::rustc-link-arg-bin=dago-run=-static-pie");
    // Packed relocations make a start quicker, but an older C library would not apply them.
    if env::var("HOST") == env::var("TARGET") && glibc_version() >= Some(vec![2, 36]) {
        println!("cargo::rustc-link-arg-bin=dago-run=-Wl,-z,pack-relative-relocs");
    }
    Ok(())
}

fn glibc_version() -> Option<Vec<u32>> {
    let said = Command::new("getconf").arg("GNU_LIBC_VERSION").output().ok()?.stdout;
    let version = str::from_utf8(&said).ok()?.trim().strip_prefix("glibc ")?;
    version.split('.').map(|part| part.parse().ok()).collect()
}
