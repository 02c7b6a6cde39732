/* Linked into a host's processes. It kills the one that makes the host's Nth change to its
 * spool, just before the change. The file COUNTER is N bytes long and shrinks by one at each. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/file.h>
#include <unistd.h>

static int is_due(void) {
    int counter = open(COUNTER, O_RDWR | O_CLOEXEC);
    if (counter < 0) return 0;
    flock(counter, LOCK_EX);
    off_t left = lseek(counter, 0, SEEK_END);
    int due = left > 0 && ftruncate(counter, left - 1) == 0 && left == 1;
    close(counter);
    return due;
}

#define STEP(name, parameters, ...)                                   \
    int name parameters {                                             \
        if (is_due()) raise(SIGKILL);                                 \
        return ((int(*) parameters)dlsym(RTLD_NEXT, #name))(__VA_ARGS__); \
    }

STEP(fsync, (int file), file)
STEP(rename, (const char *from, const char *to), from, to)
STEP(unlink, (const char *path), path)
