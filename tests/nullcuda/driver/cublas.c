// cuBLAS, which has a handle and an algorithm for every product.
#include "null.h"

enum { HEURISTIC_RESULT_BYTES = 96 };

int IMPL(cublasCreate_v2)(void** handle) {
  *handle = null_new_handle();
  return SUCCESS;
}

int IMPL(cublasLtMatmulAlgoGetHeuristic)(void* handle, void* operation, void* a, void* b, void* c, void* d,
                                         void* preference, int wanted, void* results, int* found) {
  memset(results, 0, HEURISTIC_RESULT_BYTES);
  *found = 1;
  return SUCCESS;
}
