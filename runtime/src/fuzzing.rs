//! The parsers, for fuzz/.

pub use crate::agent::archive::in_memory;
pub use crate::agent::output::{Frame, Log, write_frame};
pub use crate::agent::scan::{scan, scan_agent};
pub use crate::agent::{Address, Manifest};
pub use crate::jail::{Share, UidRange, net::Port};
pub use crate::ssh::stream::IncomingFile;
pub use crate::ssh::{Destination, scp, sftp};
pub use crate::units::{Cores, Size, Span};
