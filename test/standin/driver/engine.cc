// The thread that plays the GPUs. It runs work as late as a GPU could: when the host waits or
// polls for it, when another rank waits for it, or when the host has long left it alone.
#include <algorithm>
#include <condition_variable>

#include "driver/fault.h"
#include "driver/state.h"

namespace standin {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

auto& wake = *new std::condition_variable;
auto& progress = *new std::condition_variable;
auto& busy = *new std::vector<std::shared_ptr<CUstream_st>>;  // the streams with a queue
Clock::time_point last_push;

void demand_unasked() {
  static const std::chrono::milliseconds patience(setting("LOCKSTEP_STANDIN_PATIENCE_MS", 1000));
  for (auto& stream : busy) {
    if (Clock::now() - last_push > patience) demand(stream->end());
    auto first = std::find_if(stream->queue.begin(), stream->queue.end(), [](auto& q) { return bool(q.work.wanted); });
    if (first != stream->queue.end() && first->work.wanted()) {
      demand({stream, stream->done + (first - stream->queue.begin()) + 1});
    }
  }
}

// advance tries the first item of a stream, and says whether anything changed.
bool advance(Lock& lock, CUstream_st& stream) {
  if (stream.done >= stream.demanded) return false;
  CUctx_st& context = *stream.context;
  Queued& first = stream.queue.front();
  if (!context.fault) {
    for (const Mark& mark : first.after) {
      if (!reached(mark)) return demand(mark);
    }
    lock.unlock();
    Outcome outcome = run_guarded(first.work.step);
    lock.lock();
    if (outcome.fault) {
      context.fault = outcome.fault;
      context.fault_text = first.work.name + ": " + outcome.why;
      report("fault in " + first.work.name, outcome.why);
    } else if (!outcome.done) {
      return false;
    }
  }
  stream.queue.pop_front();
  stream.done++;
  return true;
}

[[noreturn]] void run() {
  catch_faults_on_this_thread();
  Random random;
  Lock lock(driver_mutex());
  for (int idle = 0;;) {
    auto turn = busy;
    random.shuffle(turn.data(), turn.size());
    bool moved = false;
    for (auto& stream : turn) {
      while (advance(lock, *stream)) moved = true;
    }
    busy.erase(std::remove_if(busy.begin(), busy.end(), [](auto& s) { return s->queue.empty(); }), busy.end());
    if (moved) {
      idle = 0;
      progress.notify_all();
    } else if (busy.empty()) {
      wake.wait(lock);
    } else {
      demand_unasked();
      idle = std::min(idle + 1, 50);
      wake.wait_for(lock, idle * 20us);
    }
  }
}

}  // namespace

void start_engine() {
  static std::once_flag once;
  std::call_once(once, [] { start_without_signals(run); });
}

Mark push(CUstream_st& stream, Work work, std::vector<Mark> after) {
  work.graph_token = nullptr;
  if (work.chain) {
    after.push_back(*work.chain);
    *work.chain = {stream.shared_from_this(), stream.pushed + 1};
  }
  stream.queue.push_back({std::move(work), std::move(after)});
  stream.pushed++;
  last_push = Clock::now();
  if (!std::count(busy.begin(), busy.end(), stream.shared_from_this())) {
    busy.push_back(stream.shared_from_this());
    wake.notify_one();
  }
  return stream.end();
}

bool reached(const Mark& mark) { return !mark.stream || mark.stream->done >= mark.count; }

bool demand(const Mark& mark) {
  if (reached(mark) || mark.stream->demanded >= mark.count) return false;
  mark.stream->demanded = mark.count;
  wake.notify_one();
  return true;
}

void await(Lock& lock, Mark mark) {
  demand(mark);
  progress.wait(lock, [&] { return reached(mark); });
  if (mark.stream) require_healthy(*mark.stream->context);
}

// The first poll of unfinished work always says no. Later ones lend the engine their processor.
bool poll(Lock& lock, Mark mark) {
  if (demand(mark)) return false;
  bool done = progress.wait_for(lock, 1ms, [&] { return reached(mark); });
  if (mark.stream) require_healthy(*mark.stream->context);
  return done;
}

void drain(Lock& lock, CUctx_st& context) {
  std::vector<Mark> ends;
  for (auto& stream : busy) {
    if (stream->context == &context) ends.push_back(stream->end());
  }
  for (const Mark& end : ends) demand(end);
  progress.wait(lock, [&] { return std::all_of(ends.begin(), ends.end(), reached); });
  require_healthy(context);
}

}  // namespace standin
