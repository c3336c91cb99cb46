// The extension module: finds the instruction sets that this processor has, and runs jobs.
#include <Python.h>

#include <string.h>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "job.h"

namespace compressed_optim {

// Zen 4 packs fastest with the short distance. With the long one Ice Lake is a tenth faster, and
// Zen 5, the first of AMD's with VP2INTERSECT, a fifth.
#if defined(__x86_64__)
const uint64_t prefetch_bytes =
    (__builtin_cpu_init(), __builtin_cpu_is("intel") || __builtin_cpu_supports("avx512vp2intersect"))
        ? 2048
        : 512;
#else
const uint64_t prefetch_bytes = 512;
#endif

namespace {

struct Path {
  const char* name;
  void (*run)(const Job&);
  bool (*usable)();
};

bool always() { return true; }

#if defined(__x86_64__)
bool has_avx512() { return __builtin_cpu_supports("avx512f"); }

bool has_avx2() {
  // Asked once: under a hypervisor, cpuid costs tens of microseconds.
  static const bool f16c = [] {
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  }();
  return f16c && __builtin_cpu_supports("avx2");
}
#endif

// Fastest first.
const Path kPaths[] = {
#if defined(PORTABLE_ONLY)
#elif defined(__x86_64__)
    {"avx512", run_avx512, has_avx512},
    {"avx2", run_avx2, has_avx2},
#elif defined(__aarch64__)
    {"neon", run_neon, always},
#endif
    {"portable", run_portable, always},
};

PyObject* instruction_sets(PyObject*, PyObject*) {
  PyObject* names = PyList_New(0);
  for (const Path& path : kPaths) {
    if (!names || !path.usable()) continue;
    PyObject* name = PyUnicode_FromString(path.name);
    if (!name || PyList_Append(names, name) < 0) Py_CLEAR(names);
    Py_XDECREF(name);
  }
  return names;
}

PyObject* threaded(PyObject*, PyObject*) {
#ifdef _OPENMP
  Py_RETURN_TRUE;
#else
  Py_RETURN_FALSE;
#endif
}

PyObject* run(PyObject*, PyObject* args) {
  const char* name;
  PyObject* bytes;
  if (!PyArg_ParseTuple(args, "sS", &name, &bytes)) return nullptr;
  Job job;
  if (PyBytes_Size(bytes) != sizeof job) {
    return PyErr_Format(PyExc_ValueError, "a job is %zu bytes long", sizeof job);
  }
  memcpy(&job, PyBytes_AsString(bytes), sizeof job);
  for (const Path& path : kPaths) {
    if (strcmp(path.name, name) != 0 || !path.usable()) continue;
    PyThreadState* state = PyEval_SaveThread();
    path.run(job);
    PyEval_RestoreThread(state);
    Py_RETURN_NONE;
  }
  return PyErr_Format(PyExc_ValueError, "this processor cannot run the %s kernels", name);
}

PyMethodDef methods[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS, "The usable paths, fastest first."},
    {"threaded", threaded, METH_NOARGS, "Whether the kernels were built with OpenMP."},
    {"run", run, METH_VARARGS, "Run a job on the named path."},
    {},
};

PyModuleDef module = {PyModuleDef_HEAD_INIT, "_native", nullptr, 0, methods, {}, {}, {}, {}};

}  // namespace
}  // namespace compressed_optim

PyMODINIT_FUNC PyInit__native() { return PyModule_Create(&compressed_optim::module); }
