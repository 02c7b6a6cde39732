//! The copy for syslog. The journal listens on the same socket.

use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::Kind;

/// How long one process waits, once, for a daemon whose queue is full.
const PATIENCE: Duration = Duration::from_millis(200);

static IS_STALLED: AtomicBool = AtomicBool::new(false);

/// A machine may have no such daemon. The file is the record.
pub(super) fn send(socket: &Path, kind: Kind, line: &str) {
    let severity = match kind {
        Kind::Alert => libc::LOG_WARNING,
        Kind::Refusal | Kind::Denial | Kind::Flood => libc::LOG_NOTICE,
        _ => libc::LOG_INFO,
    };
    let message =
        format!("<{}>dago[{}]: {line}", libc::LOG_AUTHPRIV | severity, std::process::id());
    if socket.as_os_str().is_empty() {
        return;
    }
    let sent = UnixDatagram::unbound().and_then(|own| {
        own.set_nonblocking(IS_STALLED.load(Relaxed))?;
        own.set_write_timeout(Some(PATIENCE))?;
        own.send_to(message.as_bytes(), socket)
    });
    IS_STALLED.fetch_or(sent.is_err(), Relaxed);
}
