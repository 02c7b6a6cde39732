// Visits the hosts of `route`, skips those that it can't reach, and lists where it has been.
// It speaks the socket protocol of docs/languages.md. Build it with: cc -static -o tour tour.c
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define MOST 4096
#define ASK(...) ask((const char *[]){__VA_ARGS__, NULL})

// Sends a request. Returns the fields of the answer, or says why it was refused and returns NULL.
static const char **ask(const char **fields) {
    struct sockaddr_un address = {AF_UNIX, "/run/dago/socket"};
    int link = socket(AF_UNIX, SOCK_STREAM, 0);
    if (connect(link, (struct sockaddr *)&address, sizeof address)) err(1, "%s", address.sun_path);
    fflush(NULL); // `go` does not come back.
    for (const char **field = fields; *field; field++)
        if (write(link, *field, strlen(*field) + (field[1] != NULL)) < 0) err(1, "write");
    shutdown(link, SHUT_WR);

    char *answer = calloc(MOST + 1, 1);
    const char **parts = calloc(MOST + 2, sizeof *parts), **part = parts;
    ssize_t size = answer && parts ? recv(link, answer, MOST, MSG_WAITALL) : -1;
    if (size < 1 || size == MOST) errx(1, "%s: the answer is missing or too long", fields[0]);
    close(link);
    if (answer[0] != '+') return warnx("%s", answer + 1), NULL;
    for (char *at = answer + 1; at <= answer + size; at += strlen(at) + 1) *part++ = at;
    return parts;
}

int main(void) {
    const char *here = getenv("DAGO_HOST"), *seen[MOST + 4] = {"setarray", "seen"};
    printf("hello from %s\n", here);
    const char **before = ASK("getdata", "seen"), **route = ASK("getdata", "route");
    if (!before || !route) return 1;
    int count = 2;
    while (*++before) seen[count++] = *before;
    seen[count] = here;
    if (!ask(seen)) return 1;

    char *rest = strdup(route[1] ? route[1] : ""), *host, line[MOST + 16];
    while ((host = strtok_r(rest, " ", &rest))) {
        ASK("setdata", "route", rest);
        ASK("go", host);
        snprintf(line, sizeof line, "skipped %s\n", host);
        ASK("result", line);
    }
    ASK("result", "visited");
    for (const char **item = seen + 2; *item; item++) ASK("result", " "), ASK("result", *item);
    ASK("result", "\n");
}
