// Graphs. A node holds the arguments that it was captured with; nodes run in the order of capture.
#include "driver/state.h"

using namespace standin;

struct CUgraphExec_st : CUgraph_st {};

Handles<CUgraph_st>& standin::graphs = *new Handles<CUgraph_st>;

namespace {

auto& executables = *new Handles<CUgraphExec_st>;

}  // namespace

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long flags) {
  return api(__func__, [&] {
    current();
    if (flags & ~CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY) die("cuGraphInstantiateWithFlags", "these flags are not implemented");
    out(executable) = executables.add(std::make_shared<CUgraphExec_st>(CUgraphExec_st{graphs.at(graph)}));
  });
}

CUresult cuGraphUpload(CUgraphExec executable, CUstream stream) {
  return api(__func__, [&] {
    executables.at(executable);
    forbid_if_capturing(stream_of(stream));
  });
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream handle) {
  return api(__func__, [&] {
    CUstream_st& stream = stream_of(handle);
    forbid_if_capturing(stream);
    REQUIRE(executables.at(executable).context == stream.context, CUDA_ERROR_INVALID_VALUE,
            "the graph belongs to another context");
    for (const Work& node : executable->nodes) submit(stream, node);
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return api(__func__, [&] { graphs.remove(graph); });
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  return api(__func__, [&] { executables.remove(executable); });
}
