# shellcheck shell=bash
cat >main.c <<'C'
#include <math.h>
#include <pthread.h>
#include <stdio.h>

static void *work(void *number) { printf("%.3f\n", sqrt(*(double *)number)); pthread_exit(0); }

int main(void) {
    pthread_t thread;
    double two = 2;
    long sum = 0;
    pthread_create(&thread, 0, work, &two);
    pthread_join(thread, 0);
#pragma omp parallel for reduction(+ : sum)
    for (int n = 0; n < 1000; n++) sum += n;
    printf("%ld\n", sum);
}
C
make -j2 main CFLAGS='-O2 -fopenmp' LDLIBS=-lm
./main
