# shellcheck shell=bash
echo penne >a
tar -cf a.tar --owner 0 --group 33 a
rm a
fakeroot sh -c 'tar -xf a.tar; stat -c %u:%g a; chown 5:6 a; stat -c %u:%g a'
chown 0 a 2>&1 || true
chgrp 0 a 2>&1 || true
chown "$(id -u):$(id -g)" a
/usr/bin/python3 -c 'import os; os.setuid(os.getuid()); os.setuid(0)' 2>&1 | tail -1
