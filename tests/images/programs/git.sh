# shellcheck shell=bash
export GIT_{AUTHOR,COMMITTER}_{NAME=Ada,EMAIL=ada@example.org,DATE=2020-01-01T00:00Z}
git init -q -b main one
echo text >one/file
git -C one add file
git -C one commit -qm first
git -C one gc -q
git clone -q "file://$PWD/one" two
git -C two log --stat
git -C two fsck
