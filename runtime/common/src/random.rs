//! Random values that nobody can guess.

/// From the kernel.
pub fn random_bytes<const N: usize>() -> [u8; N] {
    let (mut bytes, flags) = ([0; N], rustix::rand::GetRandomFlags::empty());
    let count = rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes[..], flags));
    assert_eq!(count, Ok(N), "getrandom failed");
    bytes
}

pub fn random_hex() -> String {
    hex::encode(random_bytes::<16>())
}
