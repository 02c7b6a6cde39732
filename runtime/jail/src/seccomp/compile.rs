//! Compiles a seccomp profile in OCI's format to classic BPF. The build script uses this file too.
//!
//! Whatever it can't carry out exactly is an error, so a filter is never wider than its profile.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::{Read, Seek};

use anyhow::{Context, Result, bail, ensure};
use libseccomp::{
    ScmpAction, ScmpArgCompare, ScmpCompareOp, ScmpFilterContext, ScmpSyscall, ScmpVersion,
    check_version,
};
use oci_spec::runtime::{LinuxSeccomp, LinuxSeccompAction, LinuxSeccompArg, LinuxSeccompOperator};
use rustix::fs::{MemfdFlags, memfd_create};
use serde_json::Value;

const PROFILE_KEYS: [&str; 4] = ["defaultAction", "defaultErrnoRet", "architectures", "syscalls"];
const RULE_KEYS: [&str; 4] = ["names", "action", "errnoRet", "args"];
const CONDITION_KEYS: [&str; 4] = ["index", "value", "valueTwo", "op"];
/// The most that the kernel loads: 4,096 instructions.
const MAX_BYTES: usize = 4096 * 8;

/// The filter for this architecture. A call through any other kills the process.
pub fn compile(json: &str) -> Result<Vec<u8>> {
    let json = json.trim_start_matches('\u{feff}');
    check_keys(&serde_json::from_str(json)?)?;
    let profile: LinuxSeccomp = serde_json::from_str(json)?;
    let otherwise = action(profile.default_action(), profile.default_errno_ret())?;
    let mut filter = ScmpFilterContext::new(otherwise)?;
    filter.set_act_badarch(ScmpAction::KillProcess)?;
    // A binary tree loads several times faster than a list.
    filter.set_ctl_optimize(2)?;
    let mut earlier: HashMap<&str, Vec<(ScmpAction, &[LinuxSeccompArg])>> = HashMap::new();
    let mut newest = 0;
    for rule in profile.syscalls().iter().flatten() {
        let action = action(rule.action(), rule.errno_ret())?;
        let arguments = rule.args().as_deref().unwrap_or_default();
        let conditions = arguments.iter().map(condition).collect::<Result<Vec<_>>>()?;
        for name in rule.names() {
            let call = ScmpSyscall::from_name(name).ok();
            let call = call.with_context(|| format!("libseccomp does not know the call {name}"))?;
            let rules = earlier.entry(name).or_default();
            // libseccomp would drop one of the two without a word.
            ensure!(
                rules.iter().all(|&(other, its)| other == action || are_disjoint(arguments, its)),
                "two rules for {name} have different actions and may both match; keep one"
            );
            ensure!(
                !allows(otherwise) || allows(action) || arguments.iter().all(ignores_upper_half),
                "a program could pass the denial of {name} by setting an argument's upper 32 bits, \
                 which the kernel often ignores; write each condition as {{\"op\": \
                 \"SCMP_CMP_MASKED_EQ\", \"value\": 4294967295, \"valueTwo\": NUMBER}}, or deny by default"
            );
            rules.push((action, arguments));
            // A negative number stands for a call that only other architectures have.
            newest = newest.max(i32::from(call));
            if i32::from(call) >= 0 && action != otherwise {
                filter
                    .add_rule_conditional(action, call, &conditions)
                    .with_context(|| format!("libseccomp refuses a rule for {name}"))?;
            }
        }
    }
    let mut program = match otherwise {
        ScmpAction::Errno(_) => absent_above(newest as u32),
        _ => Vec::new(),
    };
    let mut file = File::from(memfd_create("filter", MemfdFlags::CLOEXEC)?);
    filter.export_bpf(&file)?;
    file.rewind()?;
    file.read_to_end(&mut program)?;
    ensure!(program.len() <= MAX_BYTES, "the filter is longer than the kernel allows");
    Ok(program)
}

/// oci-spec passes over keys that it does not know, and some of Docker's narrow a rule.
fn check_keys(profile: &Value) -> Result<()> {
    fn items(list: &Value) -> impl Iterator<Item = &Value> {
        list.as_array().into_iter().flatten()
    }
    let mut unknown = BTreeSet::new();
    let mut check = |object: &Value, known: [&str; 4]| {
        let keys = object.as_object().into_iter().flat_map(|object| object.keys());
        unknown.extend(keys.filter(|key| *key != "comment" && !known.contains(&&***key)).cloned());
    };
    check(profile, PROFILE_KEYS);
    for rule in items(&profile["syscalls"]) {
        check(rule, RULE_KEYS);
        items(&rule["args"]).for_each(|condition| check(condition, CONDITION_KEYS));
    }
    let advice = match unknown.contains("includes") || unknown.contains("excludes") {
        true => {
            "these are Docker's conditional rules: decide on each, and write a plain OCI profile"
        }
        false => "docs/seccomp.md lists the keys",
    };
    let unknown: Vec<_> = unknown.iter().map(|key| format!("`{key}`")).collect();
    ensure!(unknown.is_empty(), "unknown key {}; {advice}", unknown.join(", "));
    Ok(())
}

fn allows(action: ScmpAction) -> bool {
    matches!(action, ScmpAction::Allow | ScmpAction::Log)
}

fn ignores_upper_half(condition: &LinuxSeccompArg) -> bool {
    condition.op() == LinuxSeccompOperator::ScmpCmpMaskedEq && condition.value() >> 32 == 0
}

/// Whether no call can meet both lists of conditions, as far as equality and masks show.
fn are_disjoint(ours: &[LinuxSeccompArg], theirs: &[LinuxSeccompArg]) -> bool {
    use LinuxSeccompOperator::{ScmpCmpEq, ScmpCmpMaskedEq, ScmpCmpNe};
    let fixed_bits = |one: &LinuxSeccompArg| match one.op() {
        ScmpCmpEq => (u64::MAX, one.value()),
        ScmpCmpMaskedEq => (one.value(), one.value_two().unwrap_or(0)),
        _ => (0, 0),
    };
    let exclude = |a: &LinuxSeccompArg, b: &LinuxSeccompArg| match (a.op(), b.op()) {
        (ScmpCmpEq, ScmpCmpNe) | (ScmpCmpNe, ScmpCmpEq) => a.value() == b.value(),
        _ => {
            let ((a_mask, a_bits), (b_mask, b_bits)) = (fixed_bits(a), fixed_bits(b));
            (a_bits ^ b_bits) & a_mask & b_mask != 0
        }
    };
    ours.iter().any(|a| theirs.iter().any(|b| a.index() == b.index() && exclude(a, b)))
}

/// Instructions that answer ENOSYS to calls newer than the profile, so that C libraries fall back.
fn absent_above(newest: u32) -> Vec<u8> {
    let instruction = |code: u32, skip_if_false: u8, operand: u32| {
        [&(code as u16).to_ne_bytes()[..], &[0, skip_if_false], &operand.to_ne_bytes()].concat()
    };
    [
        instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        instruction(libc::BPF_JMP | libc::BPF_JGT | libc::BPF_K, 1, newest),
        instruction(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32),
    ]
    .concat()
}

fn action(action: LinuxSeccompAction, errno: Option<u32>) -> Result<ScmpAction> {
    use LinuxSeccompAction::*;
    Ok(match action {
        ScmpActAllow => ScmpAction::Allow,
        ScmpActLog => ScmpAction::Log,
        ScmpActTrap => ScmpAction::Trap,
        ScmpActKill | ScmpActKillThread => ScmpAction::KillThread,
        ScmpActKillProcess => ScmpAction::KillProcess,
        ScmpActErrno => match errno.unwrap_or(libc::EPERM as u32) {
            errno @ ..4095 => ScmpAction::Errno(errno as i32),
            errno => bail!("{errno} is not an errno"),
        },
        ScmpActNotify | ScmpActTrace => bail!("the action {action} is not supported"),
    })
}

fn condition(argument: &LinuxSeccompArg) -> Result<ScmpArgCompare> {
    use LinuxSeccompOperator::*;
    let (index, value) = (argument.index(), argument.value());
    ensure!(index < 6, "a call has no argument of index {index}");
    let (operator, operand) = match argument.op() {
        ScmpCmpEq => (ScmpCompareOp::Equal, value),
        ScmpCmpNe => (ScmpCompareOp::NotEqual, value),
        ScmpCmpMaskedEq => {
            let bits = argument.value_two().unwrap_or(0);
            // libseccomp would drop those bits, and so match calls that the profile does not.
            ensure!(
                bits & !value == 0,
                "`valueTwo` {bits} has bits outside the mask {value}, so it can never match; \
                 put the mask in `value` and the wanted bits in `valueTwo`"
            );
            (ScmpCompareOp::MaskedEqual(value), bits)
        }
        range if !check_version(ScmpVersion::from((2, 6, 1)))? => {
            bail!("libseccomp before 2.6.1 can merge {range} wrongly; use equality or a mask")
        }
        ScmpCmpLt => (ScmpCompareOp::Less, value),
        ScmpCmpLe => (ScmpCompareOp::LessOrEqual, value),
        ScmpCmpGt => (ScmpCompareOp::Greater, value),
        ScmpCmpGe => (ScmpCompareOp::GreaterEqual, value),
    };
    Ok(ScmpArgCompare::new(index as u32, operator, operand))
}
