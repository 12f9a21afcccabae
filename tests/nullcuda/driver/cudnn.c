// cuDNN: as much as torch's RNNs and batch norm ask of it. An RNN's weights lie as cuDNN lays them out.
#include "null.h"

#include <library_types.h>

// Values of cuDNN's enums.
enum { FLOAT = 0, DOUBLE = 1 };
enum { LSTM = 2, GRU = 3 };

enum { WORKSPACE_BYTES = 64 };

size_t IMPL(cudnnGetVersion)(void) { return null_setting("NULL_CUDNN", CUDNN_VERSION); }

size_t IMPL(cudnnGetCudartVersion)(void) { return RUNTIME_VERSION; }

int IMPL(cudnnGetProperty)(libraryPropertyType property, int* value) {
  *value = 0;
  if (property == MAJOR_VERSION) *value = CUDNN_VERSION / 10000;
  if (property == MINOR_VERSION) *value = CUDNN_VERSION / 100 % 100;
  return SUCCESS;
}

int IMPL(cudnnCreate)(void** handle) {
  *handle = null_new_handle();
  return SUCCESS;
}

// ---- Tensors -----------------------------------------------------------------

typedef struct {
  int type;
  int axes;
  int sizes[30];
} Tensor;

int IMPL(cudnnCreateTensorDescriptor)(Tensor** tensor) {
  *tensor = calloc(1, sizeof(Tensor));
  return SUCCESS;
}

int IMPL(cudnnSetTensorNdDescriptor)(Tensor* tensor, int type, int axes, const int* sizes) {
  tensor->type = type;
  tensor->axes = axes;
  memcpy(tensor->sizes, sizes, axes * sizeof(int));
  return SUCCESS;
}

int IMPL(cudnnGetTensorNdDescriptor)(const Tensor* tensor, int most_axes, int* type, int* axes, int* sizes) {
  *type = tensor->type;
  *axes = tensor->axes;
  memcpy(sizes, tensor->sizes, tensor->axes * sizeof(int));
  return SUCCESS;
}

// ---- Recurrent layers --------------------------------------------------------

// Each direction of each layer is a cell. The buffer has the matrices of all cells, and then their biases.
// A cell has a matrix and a bias for each gate on its input, and then the same on its hidden state.
typedef struct {
  int gates;
  int directions;
  int type;
  int input_size;
  int hidden_size;
  int layers;
} Rnn;

static long element_bytes(const Rnn* rnn) {
  if (rnn->type == FLOAT) return 4;
  if (rnn->type == DOUBLE) return 8;
  return 2;
}

static int cell_count(const Rnn* rnn) { return rnn->layers * rnn->directions; }

static long input_size(const Rnn* rnn, int cell) {
  const int is_in_first_layer = cell < rnn->directions;
  return is_in_first_layer ? rnn->input_size : rnn->hidden_size * rnn->directions;
}

// These two count elements from the start of the buffer.
static long start_of_matrices(const Rnn* rnn, int cell) {
  long start = 0;
  for (int earlier = 0; earlier < cell; earlier++)
    start += rnn->gates * rnn->hidden_size * (input_size(rnn, earlier) + rnn->hidden_size);
  return start;
}

static long start_of_biases(const Rnn* rnn, int cell) {
  return start_of_matrices(rnn, cell_count(rnn)) + 2L * cell * rnn->gates * rnn->hidden_size;
}

int IMPL(cudnnCreateRNNDescriptor)(Rnn** rnn) {
  *rnn = calloc(1, sizeof(Rnn));
  return SUCCESS;
}

int IMPL(cudnnSetRNNDescriptor_v8)(Rnn* rnn, int algorithm, int kind, int bias_mode, int is_bidirectional,
                                   int input_mode, int type, int math_precision, int math_type, int input_size,
                                   int hidden_size, int projection_size, int layers) {
  rnn->gates = 1;
  if (kind == LSTM) rnn->gates = 4;
  if (kind == GRU) rnn->gates = 3;
  rnn->directions = is_bidirectional ? 2 : 1;
  rnn->type = type;
  rnn->input_size = input_size;
  rnn->hidden_size = hidden_size;
  rnn->layers = layers;
  return SUCCESS;
}

int IMPL(cudnnGetRNNWeightSpaceSize)(void* handle, const Rnn* rnn, size_t* bytes) {
  *bytes = element_bytes(rnn) * start_of_biases(rnn, cell_count(rnn));
  return SUCCESS;
}

// `index` counts the matrices of the cell.
int IMPL(cudnnGetRNNWeightParams)(void* handle, const Rnn* rnn, int cell, size_t bytes, char* buffer, int index,
                                  Tensor* matrix, void** matrix_address, Tensor* bias, void** bias_address) {
  const int rows = rnn->hidden_size;
  const int is_on_input = index < rnn->gates;
  const int columns = is_on_input ? input_size(rnn, cell) : rows;
  const long columns_before = is_on_input ? index * columns
                                          : rnn->gates * input_size(rnn, cell) + (index - rnn->gates) * columns;
  if (matrix) *matrix = (Tensor){rnn->type, 3, {1, rows, columns}};
  if (bias) *bias = (Tensor){rnn->type, 3, {1, rows, 1}};
  if (matrix_address)
    *matrix_address = buffer + element_bytes(rnn) * (start_of_matrices(rnn, cell) + rows * columns_before);
  if (bias_address) *bias_address = buffer + element_bytes(rnn) * (start_of_biases(rnn, cell) + rows * index);
  return SUCCESS;
}

int IMPL(cudnnGetRNNTempSpaceSizes)(void* handle, void* rnn, int mode, void* input, size_t* workspace_bytes,
                                    size_t* reserve_bytes) {
  *workspace_bytes = WORKSPACE_BYTES;
  if (reserve_bytes) *reserve_bytes = WORKSPACE_BYTES;
  return SUCCESS;
}

int IMPL(cudnnRNNForward)(void) {
  null_increase(RNN_FORWARDS);
  return SUCCESS;
}

// ---- Dropout -----------------------------------------------------------------

int IMPL(cudnnCreateDropoutDescriptor)(void** dropout) {
  *dropout = null_new_handle();
  return SUCCESS;
}

int IMPL(cudnnDropoutGetStatesSize)(void* handle, size_t* bytes) {
  *bytes = 4096;
  return SUCCESS;
}

int IMPL(cudnnSetDropoutDescriptor)(void* dropout, void* handle, float probability, void* states) {
  if (states) {
    null_increase(DROPOUT_STATES);
    LOG("cuDNN dropout state built on %d", null_device);
  }
  return SUCCESS;
}

// ---- Batch norm --------------------------------------------------------------

int IMPL(cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize)(void* handle, int mode, int operations, void* x,
                                                                   void* z, void* y, void* weights, void* activation,
                                                                   size_t* bytes) {
  *bytes = WORKSPACE_BYTES;
  return SUCCESS;
}

int IMPL(cudnnGetBatchNormalizationBackwardExWorkspaceSize)(void* handle, int mode, int operations, void* x, void* y,
                                                            void* dy, void* dz, void* dx, void* weights,
                                                            void* activation, size_t* bytes) {
  *bytes = WORKSPACE_BYTES;
  return SUCCESS;
}

int IMPL(cudnnGetBatchNormalizationTrainingExReserveSpaceSize)(void* handle, int mode, int operations,
                                                               void* activation, void* x, size_t* bytes) {
  *bytes = WORKSPACE_BYTES;
  return SUCCESS;
}
