# shellcheck shell=bash
# For a script that runs as root: makes the unprivileged account of the tests, the demo and the
# benchmark, and defines `as_account [NAME=VALUE...] COMMAND...`.
account=dago-test
if ! id "$account" &>/dev/null; then
  echo "adding the user $account, which has no password and no key" >&2
  # sshd turns away a locked account, so the password is one that nothing matches.
  useradd --create-home --shell /bin/sh --password '*' "$account"
fi

as_account() {
  setpriv --reuid "$account" --regid "$account" --init-groups \
    env -i --default-signal "HOME=$(getent passwd "$account" | cut -d: -f6)" "USER=$account" "$@"
}
