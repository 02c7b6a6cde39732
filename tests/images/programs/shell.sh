# shellcheck shell=bash
seq 100000 | sort -rn | head -n 3 | paste -sd+
yes | head -n 1
echo "writer: ${PIPESTATUS[0]}"
diff <(echo a) <(echo b) || true
(echo out >/dev/stdout) | cat
echo in | cat /dev/stdin
(echo error >/dev/stderr) 2>&1 | cat
echo 'a b' | awk '{print $2}'
printf 'b\na\nÉ\n' | sort | sed 's/É/&!/' | wc -m
for folder in /tmp /var/tmp /dev/shm; do file=$(mktemp -p $folder) && rm "$file" && echo $folder; done
head -c 1 /dev/zero >/dev/full || echo full
mkfifo fifo
echo through >fifo &
cat fifo
mkdir -p a/b && echo text >a/b/file && cp -a a c && tar -czf c.tgz c && tar -tzf c.tgz
flock lock timeout 60 nice -n 1 echo locked
df . >/dev/null && ps -o comm= $$ && cat /etc/os-release
