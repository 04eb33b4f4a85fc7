// Prints how many bytes a second some threads can read from memory:  ./bandwidth THREADS
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

typedef uint64_t Line __attribute__((vector_size(32)));
enum { BYTES = 1 << 30, PASSES = 20, LANES = 4 };  // one stream alone does not saturate a core
enum { STAGGER = 138 };  // lanes that lie a power of two apart would compete for the same cache sets
static size_t lane_lines;

static void *read_share(void *share) {
  const Line *lines = share;
  Line folded = {0};
  for (int pass = 0; pass < PASSES; pass++) {
    for (size_t i = 0; i < lane_lines; i++)
      for (int lane = 0; lane < LANES; lane++) folded ^= lines[lane * lane_lines + i];
    __asm__ volatile("" : : : "memory");
  }
  return (void *)(folded[0] ^ folded[1] ^ folded[2] ^ folded[3]);
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec / 1e9;
}

int main(int count, char **arguments) {
  const int threads = count > 1 ? atoi(arguments[1]) : 1;
  Line *memory = aligned_alloc(2 << 20, BYTES);
#ifdef MADV_HUGEPAGE
  madvise(memory, BYTES, MADV_HUGEPAGE);
#endif
  memset(memory, 7, BYTES);
  lane_lines = BYTES / sizeof(Line) / threads / LANES - STAGGER;

  pthread_t readers[threads];
  const double started = now();
  for (int i = 0; i < threads; i++) pthread_create(&readers[i], NULL, read_share, memory + i * LANES * lane_lines);
  for (int i = 0; i < threads; i++) pthread_join(readers[i], NULL);
  printf("%.0f\n", (double)PASSES * threads * LANES * lane_lines * sizeof(Line) / (now() - started));
}
