#include "harness.h"

#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fstream>
#include <iterator>
#include <string>

namespace {

struct Case {
  std::string name, report;
  void (*body)();
};

std::vector<Case>& cases() {
  static std::vector<Case> all;
  return all;
}

std::string fatbin;

std::string contents(const std::string& path) {
  std::ifstream file(path);
  return {std::istreambuf_iterator<char>(file), {}};
}

bool passes(const Case& c) {
  int log = memfd_create("log", 0);
  int status = wait_for(spawn([&] {
    dup2(log, STDERR_FILENO);
    alarm(120);  // ends a case that hangs
    c.body();
  }));
  std::string text = contents("/proc/self/fd/" + std::to_string(log));
  close(log);
  if (status == 0 && (c.report.empty() ? text.empty() : text.find(c.report) != text.npos)) return true;
  fprintf(stderr, "FAIL %s: status %d, wanted the report \"%s\"\n%s", c.name.c_str(), status, c.report.c_str(), text.c_str());
  return false;
}

}  // namespace

int add_case(const char* name, const char* report, void (*body)()) {
  cases().push_back({name, report, body});
  return 0;
}

int spawn(const std::function<void()>& body) {
  int child = fork();
  CHECK(child >= 0);
  if (child) return child;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  body();
  _Exit(0);
}

int wait_for(int child) {
  int status;
  CHECK(waitpid(child, &status, 0) == child);
  return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}

Gpu::Gpu(int ordinal) {
  OK(cuInit(0));
  OK(cuDevicePrimaryCtxRetain(&context, ordinal));
  OK(cuCtxSetCurrent(context));
  OK(cuModuleLoadData(&module, fatbin.data()));
  stream = new_stream();
}

CUstream Gpu::new_stream(unsigned flags) {
  CUstream made;
  OK(cuStreamCreate(&made, flags));
  return made;
}

CUevent Gpu::new_event() {
  CUevent made;
  OK(cuEventCreate(&made, 0));
  return made;
}

CUdeviceptr Gpu::alloc(size_t words) {
  CUdeviceptr p;
  OK(cuMemAlloc(&p, 4 * words));
  return p;
}

float* Gpu::pinned(size_t words) {
  void* p;
  OK(cuMemHostAlloc(&p, 4 * words, 0));
  return static_cast<float*>(p);
}

CUfunction Gpu::function(const char* name) {
  CUfunction found;
  OK(cuModuleGetFunction(&found, module, name));
  return found;
}

CUgraphExec Gpu::capture(const std::function<void()>& body) {
  CUgraph graph;
  CUgraphExec executable;
  OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
  body();
  OK(cuStreamEndCapture(stream, &graph));
  OK(cuGraphInstantiateWithFlags(&executable, graph, 0));
  OK(cuGraphDestroy(graph));
  return executable;
}

// Usage: test FATBIN [PART OF A CASE'S NAME]
int main(int argc, char** argv) {
  CHECK(argc > 1);
  fatbin = contents(argv[1]);
  // Work that nobody asks for must stay undone, however slow this host is.
  setenv("LOCKSTEP_STANDIN_PATIENCE_MS", "1000000", 1);
  for (const char* name : {"CUDA_VISIBLE_DEVICES", "LOCKSTEP_STANDIN_GPUS", "LOCKSTEP_STANDIN_MEMORY_MIB", "NCCL_HOSTID"}) {
    unsetenv(name);
  }
  bool finding_races = getenv("LOCKSTEP_STANDIN_RACES");
  int ran = 0, failed = 0;
  for (const Case& c : cases()) {
    if (argc > 2 && c.name.find(argv[2]) == c.name.npos) continue;
    if ((c.name.rfind("races_", 0) == 0) != finding_races) continue;
    ran++;
    failed += !passes(c);
  }
  printf("stand-in: %d of %d cases passed\n", ran - failed, ran);
  return failed || (!ran && argc == 2);
}
