// NCCL, whose calls are counted and move nothing.
#include "null.h"

int IMPL(ncclGetVersion)(int* version) {
  *version = 22809;
  return SUCCESS;
}

const char* IMPL(ncclGetErrorString)(void) { return "unhandled system error (run with NCCL_DEBUG=INFO for details)"; }

int IMPL(ncclCommInitAll)(void** communicators, int count) {
  null_increase(NCCL_STARTS);
  LOG("ncclCommInitAll %d", count);
  for (int i = 0; i < count; i++) communicators[i] = null_new_handle();
  return null_setting("NULL_NCCL_FAILS", SUCCESS);
}

int IMPL(ncclBcast)(void) {
  null_increase(NCCL_BROADCASTS);
  LOG("ncclBcast on %d", null_device);
  return SUCCESS;
}

int IMPL(ncclReduce)(void) {
  null_increase(NCCL_REDUCTIONS);
  LOG("ncclReduce on %d", null_device);
  return SUCCESS;
}
