//! The variables that DAGO itself answers for, to agents and to a mechanism's `when`.

use crate::Scope;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum StandardVariable {
    Version,
    Location,
    Owner,
    CryptMethods,
    AuthMethods,
    Time,
    IdNumber,
    Greet,
    CpuTime,
    Credits,
    Storage,
    Memory,
    BytesFree,
    WallTime,
    Hops,
    Children,
    Tier,
    Recipient,
}

impl StandardVariable {
    /// In the order of `query`.
    pub const ALL: [(&str, Self); 18] = [
        ("version", Self::Version),
        ("location", Self::Location),
        ("owner", Self::Owner),
        ("cryptmethods", Self::CryptMethods),
        ("authmethods", Self::AuthMethods),
        ("time", Self::Time),
        ("idnum", Self::IdNumber),
        ("greet", Self::Greet),
        ("cputime", Self::CpuTime),
        ("credits", Self::Credits),
        ("storage", Self::Storage),
        ("memory", Self::Memory),
        ("bytesfree", Self::BytesFree),
        ("walltime", Self::WallTime),
        ("hops", Self::Hops),
        ("children", Self::Children),
        ("tier", Self::Tier),
        ("recipient", Self::Recipient),
    ];

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|(known, _)| *known == name).map(|(_, variable)| variable)
    }

    /// Whether it is the same for all agents on a host.
    pub fn scope(self) -> Scope {
        use StandardVariable::*;
        match self {
            Version | Location | Owner | CryptMethods | AuthMethods | Time | Greet | Recipient => {
                Scope::Global
            }
            _ => Scope::Local,
        }
    }

    /// Whether a `when` may read it.
    pub fn is_for_mechanisms(self) -> bool {
        use StandardVariable::*;
        matches!(
            self,
            CpuTime
                | WallTime
                | Memory
                | Storage
                | BytesFree
                | Credits
                | Hops
                | Time
                | Tier
                | Location
        )
    }
}
