// A CUDA driver whose memory is the host's, and whose kernels do nothing.
#pragma once

#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// stubs.py routes NVIDIA's symbol of this name here. A function may leave out trailing arguments that it does not read.
#define IMPL(name) null_impl_##name

#define LOG(...)                                          \
  do {                                                    \
    if (null_log) {                                       \
      fprintf(stderr, "[null %d] ", gettid() - getpid()); \
      fprintf(stderr, __VA_ARGS__);                       \
      fputc('\n', stderr);                                \
    }                                                     \
  } while (0)

enum { SUCCESS = 0, MOST_DEVICES = 16 };

// What null_count() counts. README.md lists the numbers.
enum Counter {
  ALLOCATIONS,
  HOST_WAITS,
  LAUNCHES,
  DROPOUT_STATES,
  NCCL_STARTS,
  NCCL_BROADCASTS,
  RNN_FORWARDS,
  NCCL_REDUCTIONS,
  COUNTERS,
};

extern int null_log;
extern __thread int null_device;  // the calling thread's current one

// Adds one, and gives the count from before.
long null_increase(enum Counter counter);
// A value for an opaque handle, which differs from all earlier ones.
void* null_new_handle(void);
// The number in an environment variable.
int null_setting(const char* name, int fallback);
