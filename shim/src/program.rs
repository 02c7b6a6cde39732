//! What a program's file says that it needs.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use elf::{ElfStream, abi, endian::AnyEndian};

const ARCHITECTURES: [(u16, &str); 8] = [
    (abi::EM_X86_64, "x86_64"),
    (abi::EM_AARCH64, "aarch64"),
    (abi::EM_386, "x86"),
    (abi::EM_ARM, "arm"),
    (abi::EM_RISCV, "riscv64"),
    (abi::EM_PPC64, "powerpc64"),
    (abi::EM_S390, "s390x"),
    (abi::EM_MIPS, "mips"),
];

/// The start of a file: enough for a `#!` line or an ELF header.
pub fn head(path: &Path) -> io::Result<Vec<u8>> {
    head_of(File::open(path)?)
}

pub fn head_of(file: impl Read) -> io::Result<Vec<u8>> {
    let mut head = Vec::with_capacity(4096);
    file.take(4096).read_to_end(&mut head)?;
    Ok(head)
}

pub fn first_line(head: &[u8]) -> &[u8] {
    head.split(|&byte| byte == b'\n').next().unwrap_or_default()
}

pub fn is_elf(head: &[u8]) -> bool {
    head.starts_with(&abi::ELFMAGIC)
}

/// The file that running `name` would start.
pub fn locate(name: &OsStr) -> Option<PathBuf> {
    if name.as_bytes().contains(&b'/') {
        return Some(PathBuf::from(name)).filter(|file| file.is_file());
    }
    let runs =
        |file: &PathBuf| file.metadata().is_ok_and(|it| it.is_file() && it.mode() & 0o111 > 0);
    std::env::split_paths(&std::env::var_os("PATH")?).map(|folder| folder.join(name)).find(runs)
}

/// The words of an interpreter's line. A plain `env` is left out, since an image may lack it.
pub fn words(line: &[u8]) -> Vec<OsString> {
    let mut words = split(line, false);
    if words.len() > 1 && Path::new(&words[0]).ends_with("env") {
        if words[1] == "-S" {
            words.truncate(1);
            words.extend(split(line, true).into_iter().skip(2));
        }
        let next = words.get(1).map(|word| word.as_bytes());
        if next.is_some_and(|word| !word.starts_with(b"-") && !word.contains(&b'=')) {
            words.remove(0);
        }
    }
    words
}

/// With `has_quotes`, quotes and backslashes hold a word together, as they do for `env -S`.
fn split(line: &[u8], has_quotes: bool) -> Vec<OsString> {
    let (mut words, mut word, mut quote) = (Vec::new(), None::<Vec<u8>>, None);
    let mut bytes = line.iter().copied();
    while let Some(byte) = bytes.next() {
        match byte {
            _ if quote == Some(byte) => quote = None,
            b'"' | b'\'' if has_quotes && quote.is_none() => {
                quote = Some(byte);
                word.get_or_insert_default();
            }
            b'\\' if has_quotes && quote != Some(b'\'') => match bytes.next() {
                Some(b'_') if quote.is_none() => words.extend(word.take()),
                next => word.get_or_insert_default().extend(next.map(unescape)),
            },
            _ if byte.is_ascii_whitespace() && quote.is_none() => words.extend(word.take()),
            _ => word.get_or_insert_default().push(byte),
        }
    }
    let words = words.into_iter().chain(word).map(OsString::from_vec);
    words.filter(|word| word != "-" && word != "--").collect()
}

fn unescape(byte: u8) -> u8 {
    match byte {
        b'_' => b' ',
        b'n' => b'\n',
        b't' => b'\t',
        other => other,
    }
}

/// The architecture of an ELF file, if it is not this machine's.
pub fn foreign_architecture(head: &[u8]) -> Option<&'static str> {
    let machine = *head.get(18..).filter(|_| is_elf(head))?.first_chunk()?;
    let machine = match head[abi::EI_DATA] {
        abi::ELFDATA2MSB => u16::from_be_bytes(machine),
        _ => u16::from_le_bytes(machine),
    };
    let name = |(_, name): &(u16, &'static str)| *name;
    // On a machine that the table lacks, a number that it lacks may be our own.
    let knows_ours = ARCHITECTURES.iter().map(name).any(|name| name == std::env::consts::ARCH);
    let found = ARCHITECTURES.iter().find(|(number, _)| *number == machine).map(name);
    (found.or(knows_ours.then_some("another architecture")))
        .filter(|&name| name != std::env::consts::ARCH)
}

/// The dynamic loader that an ELF file names.
pub fn loader(path: &Path) -> Option<OsString> {
    let file = File::open(path).ok()?;
    let elf = ElfStream::<AnyEndian, _>::open_stream(&file).ok()?;
    let segment = elf.segments().iter().find(|segment| segment.p_type == abi::PT_INTERP)?;
    let mut name = vec![0; segment.p_filesz.min(4096) as usize];
    file.read_exact_at(&mut name, segment.p_offset).ok()?;
    Some(OsStr::from_bytes(name.split(|&byte| byte == 0).next()?).to_owned())
}
