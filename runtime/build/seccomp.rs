//! Compiles a seccomp profile in OCI's format to classic BPF.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, bail};
use libseccomp::{ScmpAction, ScmpArgCompare, ScmpCompareOp, ScmpFilterContext, ScmpSyscall};
use oci_spec::runtime::{LinuxSeccomp, LinuxSeccompAction, LinuxSeccompArg, LinuxSeccompOperator};

/// Writes the filter for this architecture. A call through any other kills the process.
pub fn compile(json: &str, output: &Path) -> Result<()> {
    let profile: LinuxSeccomp = serde_json::from_str(json)?;
    let mut filter =
        ScmpFilterContext::new(action(profile.default_action(), profile.default_errno_ret())?)?;
    filter.set_act_badarch(ScmpAction::KillProcess)?;
    // A binary tree loads several times faster than a list.
    filter.set_ctl_optimize(2)?;
    let mut newest = 0;
    for rule in profile.syscalls().iter().flatten() {
        let action = action(rule.action(), rule.errno_ret())?;
        let conditions = rule.args().iter().flatten().map(condition).collect::<Result<Vec<_>>>()?;
        for name in rule.names() {
            let call = ScmpSyscall::from_name(name)
                .with_context(|| format!("libseccomp does not know the call {name}"))?;
            // A negative number stands for a call that only other architectures have.
            if i32::from(call) >= 0 {
                filter.add_rule_conditional(action, call, &conditions)?;
                newest = newest.max(i32::from(call) as u32);
            }
        }
    }
    let mut file = File::create(output)?;
    file.write_all(&absent_above(newest))?;
    Ok(filter.export_bpf(&file)?)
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
    Ok(match action {
        LinuxSeccompAction::ScmpActAllow => ScmpAction::Allow,
        LinuxSeccompAction::ScmpActErrno => {
            ScmpAction::Errno(errno.map_or(libc::EPERM, |errno| errno as i32))
        }
        other => bail!("the action {other} is not supported"),
    })
}

/// Only equality and masks: libseccomp before 2.6.1 can merge ranges wrongly.
fn condition(argument: &LinuxSeccompArg) -> Result<ScmpArgCompare> {
    let (operator, operand) = match argument.op() {
        LinuxSeccompOperator::ScmpCmpEq => (ScmpCompareOp::Equal, argument.value()),
        LinuxSeccompOperator::ScmpCmpMaskedEq => {
            (ScmpCompareOp::MaskedEqual(argument.value()), argument.value_two().unwrap_or(0))
        }
        other => bail!("the comparison {other} is not supported"),
    };
    Ok(ScmpArgCompare::new(argument.index() as u32, operator, operand))
}
