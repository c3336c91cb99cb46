// Stands in for libcuda, with two devices of compute capability 9.0. It refuses what the real
// one refuses, and runs the host's build of each kernel that the loaded image names.
#include <dlfcn.h>

#include <deque>
#include <string>
#include <vector>

#include "language.h"
#include "machine.h"
// After the language, which it needs.
#include "job.h"

using compressed_optim::Job;

namespace {

enum Status {
  kSuccess = 0,
  kInvalidValue = 1,
  kNotInitialized = 3,
  kInvalidDevice = 101,
  kInvalidImage = 200,
  kInvalidContext = 201,
  kInvalidHandle = 400,
  kNotFound = 500,
  kLaunchFailed = 719,
};

struct Context {
  int device;
};
struct Module {
  Context* context;
  std::string image;
};
struct Function {
  Context* context;
  void (*kernel)(Job);
};

bool initialized;
Context contexts[] = {{0}, {1}};
std::deque<Module> modules;
std::deque<Function> functions;
thread_local std::vector<Context*> current;
const char* reason;
Function* running;
Job job;

// A cubin ends with its program headers, and PTX with a zero.
size_t image_size(const char* image) {
  if (memcmp(image, "\177ELF", 4) != 0) return strstr(image, ".target sm_") ? strlen(image) : 0;
  return *reinterpret_cast<const size_t*>(image + 32);
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// For the tests.
long long launches, last_device;
void* last_stream;
void allow(const void* start, size_t size) { emulator::allow(start, size); }
size_t bytes_moved(int size) { return emulator::bytes_moved[size]; }
size_t context_depth() { return current.size(); }

int cuInit(unsigned flags) { return initialized = true, flags ? kInvalidValue : kSuccess; }

int cuGetErrorString(int status, const char** text) {
  return *text = status == kLaunchFailed ? reason : "refused by the emulator", kSuccess;
}

int cuDeviceGet(int* device, int ordinal) {
  if (!initialized) return kNotInitialized;
  return *device = ordinal, ordinal == 0 || ordinal == 1 ? kSuccess : kInvalidDevice;
}

int cuDeviceGetAttribute(int* value, int attribute, int) {
  return *value = attribute == 75 ? 9 : 0, attribute == 75 || attribute == 76 ? 0 : kInvalidValue;
}

int cuDevicePrimaryCtxRetain(Context** context, int device) {
  return *context = contexts + device, kSuccess;
}

int cuCtxPushCurrent_v2(Context* context) {
  if (context != contexts && context != contexts + 1) return kInvalidContext;
  return current.push_back(context), kSuccess;
}

int cuCtxPopCurrent_v2(Context** context) {
  if (current.empty()) return kInvalidContext;
  return *context = current.back(), current.pop_back(), kSuccess;
}

int cuModuleLoadData(Module** module, const char* image) {
  if (current.empty()) return kInvalidContext;
  if (!image_size(image)) return kInvalidImage;
  modules.push_back({current.back(), {image, image_size(image)}});
  return *module = &modules.back(), kSuccess;
}

int cuModuleGetFunction(Function** function, Module* module, const char* name) {
  if (current.empty()) return kInvalidContext;
  Dl_info self;
  dladdr(&launches, &self);
  void* const kernel = dlsym(dlopen(self.dli_fname, RTLD_NOW), name);
  if (!kernel || module->image.find(name) == std::string::npos) return kNotFound;
  functions.push_back({module->context, reinterpret_cast<void (*)(Job)>(kernel)});
  return *function = &functions.back(), kSuccess;
}

int cuLaunchKernel(Function* function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                   unsigned threads, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                   void* stream, void** arguments, void** extra) {
  if (current.empty()) return kInvalidContext;
  if (function->context != current.back()) return kInvalidHandle;
  const bool flat = grid_y == 1 && grid_z == 1 && block_y == 1 && block_z == 1;
  if (!flat || !blocks || blocks >> 31 || shared_bytes || extra) return kInvalidValue;
  if (threads > compressed_optim::kThreads) return kInvalidValue;  // the launch bounds
  ++launches, last_device = function->context->device, last_stream = stream;
  running = function;
  memcpy(&job, arguments[0], sizeof job);
  reason = emulator::launch([] { running->kernel(job); }, blocks, threads);
  return reason ? kLaunchFailed : kSuccess;
}
}
#pragma GCC visibility pop
