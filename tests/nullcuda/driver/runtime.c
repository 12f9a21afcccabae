// The CUDA runtime and the driver's own interface: devices, memory, streams and launches.
#include "null.h"

#include <dlfcn.h>
#include <driver_types.h>
#include <sys/mman.h>

enum { PAGE = 4096, MULTIPROCESSORS = 40, WARP = 32, BLOCK_THREADS = 1024, GRID_X = 2147483647, GRID_YZ = 65535 };
static const size_t DEVICE_BYTES = 16L << 30;

// ---- What the other files use, and what a test can read ----------------------

int null_log;
__thread int null_device;
static long counts[COUNTERS];
static int has_context[MOST_DEVICES];

long null_count(int counter) { return counts[counter]; }

int null_has_ctx(int device) { return has_context[device]; }

long null_increase(enum Counter counter) { return __sync_fetch_and_add(&counts[counter], 1); }

void* null_new_handle(void) {
  static long last = 0x1000;
  return (void*)__sync_add_and_fetch(&last, 16);
}

int null_setting(const char* name, int fallback) {
  const char* value = getenv(name);
  return value ? atoi(value) : fallback;
}

// ---- Devices -----------------------------------------------------------------

static int device_count(void) { return null_setting("NULL_GPUS", 2); }

// Such as 75, for 7.5.
static int capability(int device) {
  char name[24];
  snprintf(name, sizeof name, "NULL_CC%d", device);
  return null_setting(name, null_setting("NULL_CC", 75));
}

static void make_context(int device) {
  if (has_context[device]) return;
  has_context[device] = 1;
  LOG("context created on %d", device);
}

int IMPL(cudaGetDeviceCount)(int* count) {
  *count = device_count();
  return SUCCESS;
}

int IMPL(cudaGetDevice)(int* device) {
  *device = null_device;
  return SUCCESS;
}

int IMPL(cudaSetDevice)(int device) {
  if (device >= device_count()) return cudaErrorInvalidDevice;
  null_device = device;
  make_context(device);
  return SUCCESS;
}

int IMPL(cudaGetDeviceProperties)(struct cudaDeviceProp* properties, int device) {
  *properties = (struct cudaDeviceProp){
      .name = "Null GPU",
      .major = capability(device) / 10,
      .minor = capability(device) % 10,
      .totalGlobalMem = DEVICE_BYTES,
      .multiProcessorCount = MULTIPROCESSORS,
      .warpSize = WARP,
      .maxThreadsPerBlock = BLOCK_THREADS,
      .maxThreadsPerMultiProcessor = BLOCK_THREADS,
      .maxBlocksPerMultiProcessor = 16,
      .sharedMemPerBlock = 48 << 10,
      .sharedMemPerBlockOptin = 227 << 10,
      .sharedMemPerMultiprocessor = 227 << 10,
      .regsPerBlock = 65536,
      .regsPerMultiprocessor = 65536,
      .l2CacheSize = 4 << 20,
      .maxThreadsDim = {BLOCK_THREADS, BLOCK_THREADS, 64},
      .maxGridSize = {GRID_X, GRID_YZ, GRID_YZ},
  };
  return SUCCESS;
}

int IMPL(cudaGetDeviceProperties_v2)(struct cudaDeviceProp* properties, int device) {
  return IMPL(cudaGetDeviceProperties)(properties, device);
}

static int attribute_of(enum cudaDeviceAttr attribute, int device) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return capability(device) / 10;
    case cudaDevAttrComputeCapabilityMinor: return capability(device) % 10;
    case cudaDevAttrMultiProcessorCount: return MULTIPROCESSORS;
    case cudaDevAttrWarpSize: return WARP;
    case cudaDevAttrMaxThreadsPerBlock: return BLOCK_THREADS;
    case cudaDevAttrMaxGridDimX: return GRID_X;
    default: return GRID_YZ;  // large enough for the other limits too
  }
}

int IMPL(cudaDeviceGetAttribute)(int* value, enum cudaDeviceAttr attribute, int device) {
  *value = attribute_of(attribute, device);
  return SUCCESS;
}

int IMPL(cudaDeviceCanAccessPeer)(int* can_access) {
  *can_access = null_setting("NULL_P2P", 0);
  return SUCCESS;
}

int IMPL(cuDevicePrimaryCtxGetState)(int device, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = has_context[device];
  return SUCCESS;
}

int IMPL(cuCtxGetCurrent)(void** context) {
  *context = (void*)8;  // anything but null
  return SUCCESS;
}

// ---- Memory ------------------------------------------------------------------

// Nothing is ever freed. The table only tells a copy between two devices from one within a device.
enum { MOST_BLOCKS = 1 << 16 };
static struct Block {
  const char* start;
  size_t bytes;
  int device;
} blocks[MOST_BLOCKS];

static int device_of(const char* address) {
  for (long i = 0; i < counts[ALLOCATIONS] && i < MOST_BLOCKS; i++)
    if (address >= blocks[i].start && address < blocks[i].start + blocks[i].bytes) return blocks[i].device;
  return -1;
}

int IMPL(cudaMalloc)(void** address, size_t bytes) {
  make_context(null_device);
  LOG("cudaMalloc on %d, %zu", null_device, bytes);
  *address = mmap(NULL, bytes + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  blocks[null_increase(ALLOCATIONS) % MOST_BLOCKS] = (struct Block){*address, bytes, null_device};
  return SUCCESS;
}

int IMPL(cudaHostAlloc)(void** address, size_t bytes) {
  *address = aligned_alloc(PAGE, (bytes + PAGE - 1) / PAGE * PAGE);
  return SUCCESS;
}

static int copy(void* to, const void* from, size_t bytes, int is_between_devices) {
  if (is_between_devices && null_setting("NULL_PEERS_GIVE_ZEROS", 0))
    memset(to, 0, bytes);
  else
    memmove(to, from, bytes);
  return SUCCESS;
}

int IMPL(cudaMemcpy)(void* to, const void* from, size_t bytes) { return copy(to, from, bytes, 0); }

int IMPL(cudaMemcpyAsync)(void* to, const void* from, size_t bytes, enum cudaMemcpyKind kind) {
  return copy(to, from, bytes, kind == cudaMemcpyDeviceToDevice && device_of(to) != device_of(from));
}

int IMPL(cudaMemcpyPeerAsync)(void* to, int to_device, const void* from, int from_device, size_t bytes) {
  return copy(to, from, bytes, to_device != from_device);
}

int IMPL(cudaMemsetAsync)(void* address, int value, size_t bytes) {
  memset(address, value, bytes);
  return SUCCESS;
}

int IMPL(cudaMemGetInfo)(size_t* free_bytes, size_t* total_bytes) {
  *free_bytes = DEVICE_BYTES;
  *total_bytes = DEVICE_BYTES;
  return SUCCESS;
}

int IMPL(cudaPointerGetAttributes)(struct cudaPointerAttributes* attributes) {
  attributes->type = cudaMemoryTypeUnregistered;
  attributes->device = 0;
  attributes->devicePointer = NULL;
  attributes->hostPointer = NULL;
  return SUCCESS;
}

// ---- Streams and events ------------------------------------------------------

int IMPL(cudaStreamCreateWithPriority)(void** stream) {
  *stream = null_new_handle();
  return SUCCESS;
}

int IMPL(cudaDeviceGetStreamPriorityRange)(int* least, int* greatest) {
  *least = 0;
  *greatest = -3;
  return SUCCESS;
}

int IMPL(cudaStreamSynchronize)(void* stream) {
  null_increase(HOST_WAITS);
  LOG("host waits for device %d", null_device);
  return SUCCESS;
}

int IMPL(cudaStreamIsCapturing)(void* stream, enum cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return SUCCESS;
}

int IMPL(cudaStreamGetCaptureInfo)(void* stream, enum cudaStreamCaptureStatus* status) {
  return IMPL(cudaStreamIsCapturing)(stream, status);
}

int IMPL(cudaStreamGetCaptureInfo_v2)(void* stream, enum cudaStreamCaptureStatus* status) {
  return IMPL(cudaStreamIsCapturing)(stream, status);
}

int IMPL(cudaEventCreateWithFlags)(void** event) {
  make_context(null_device);
  *event = null_new_handle();
  return SUCCESS;
}

// ---- Kernels -----------------------------------------------------------------

void* IMPL(__cudaRegisterFatBinary)(void) {
  static void* handle[4];
  return handle;
}

int IMPL(__cudaPopCallConfiguration)(void* grid, void* block, size_t* shared_bytes, void** stream) {
  *shared_bytes = 0;
  *stream = NULL;
  return SUCCESS;
}

int IMPL(cudaLaunchKernel)(void) {
  null_increase(LAUNCHES);
  return SUCCESS;
}

int IMPL(__cudaLaunchKernel)(void) { return IMPL(cudaLaunchKernel)(); }

int IMPL(cudaFuncGetAttributes)(struct cudaFuncAttributes* attributes) {
  attributes->sharedSizeBytes = 0;
  attributes->maxThreadsPerBlock = BLOCK_THREADS;
  attributes->numRegs = 32;
  attributes->ptxVersion = capability(null_device);
  attributes->binaryVersion = capability(null_device);
  return SUCCESS;
}

int IMPL(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags)(int* block_count) {
  *block_count = 2;
  return SUCCESS;
}

// ---- Versions, errors and entry points -----------------------------------------

int IMPL(cudaDriverGetVersion)(int* version) {
  *version = 13000;
  return SUCCESS;
}

int IMPL(cudaRuntimeGetVersion)(int* version) {
  *version = RUNTIME_VERSION;
  return SUCCESS;
}

const char* IMPL(cudaGetErrorString)(void) { return "null driver error"; }

const char* IMPL(cudaGetErrorName)(void) { return "null"; }

static int succeed(void) { return SUCCESS; }

int IMPL(cudaGetDriverEntryPoint)(const char* name, void** function, unsigned long flags, int* status) {
  char own_name[128];
  snprintf(own_name, sizeof own_name, "null_impl_%s", name);
  *function = dlsym(RTLD_DEFAULT, own_name);
  if (!*function) *function = succeed;
  if (status) *status = SUCCESS;
  return SUCCESS;
}

int IMPL(cudaGetDriverEntryPointByVersion)(const char* name, void** function, unsigned version, unsigned long flags,
                                           int* status) {
  return IMPL(cudaGetDriverEntryPoint)(name, function, flags, status);
}
