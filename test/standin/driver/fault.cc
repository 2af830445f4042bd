#include "driver/fault.h"

#include <setjmp.h>
#include <signal.h>
#include <unistd.h>

#include "driver/memory.h"
#include "simt/grid.h"

namespace standin {
namespace {

constexpr int kFaults[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL};

struct sigaction previous[NSIG];
std::atomic<pid_t> guarded_thread;  // set during a step
sigjmp_buf escape;
Outcome& raised = *new Outcome;
int caught_signal;
void* caught_address;

// The watchdog ticks once for each second of the engine's processor time, so a busy host cannot trip it.
constexpr int kWatchdogSignal = SIGBUS, kTimedOut = -1;
uint64_t block_seconds;

void on_tick() {
  static uint64_t block, ticks;
  ticks = block && block == simt::running_block() ? ticks + 1 : 0;
  block = simt::running_block();
  if (!block_seconds || ticks < block_seconds) return;
  caught_signal = kTimedOut;
  siglongjmp(escape, 1);
}

void start_watchdog() {
  block_seconds = setting("LOCKSTEP_STANDIN_BLOCK_SECONDS", 20);
  sigevent event = {};
  event.sigev_notify = SIGEV_THREAD_ID;
  event.sigev_signo = kWatchdogSignal;
  event._sigev_un._tid = gettid();
  timer_t timer;
  itimerspec each_second = {{1, 0}, {1, 0}};
  if (timer_create(CLOCK_THREAD_CPUTIME_ID, &event, &timer) || timer_settime(timer, 0, &each_second, nullptr)) {
    die("timer_create", "cannot start the watchdog");
  }
}

void on_signal(int number, siginfo_t* info, void* machine) {
  if (number == kWatchdogSignal && info->si_code == SI_TIMER) return on_tick();
  if (guarded_thread == gettid()) {
    caught_signal = number;
    caught_address = info->si_addr;
    siglongjmp(escape, 1);
  }
  if (number == SIGSEGV && is_device_address(info->si_addr)) {
    static const char note[] = "stand-in: the host touched device memory\n";
    (void)!write(STDERR_FILENO, note, sizeof note - 1);
  }
  if (previous[number].sa_flags & SA_SIGINFO) {
    previous[number].sa_sigaction(number, info, machine);
  } else {
    sigaction(number, &previous[number], nullptr);
    raise(number);
  }
}

sigset_t all_but_faults() {
  sigset_t set;
  sigfillset(&set);
  for (int number : kFaults) sigdelset(&set, number);
  return set;
}

Outcome after_signal() {
  sigset_t blocked = all_but_faults();
  pthread_sigmask(SIG_SETMASK, &blocked, nullptr);
  if (caught_signal == kTimedOut) return {false, CUDA_ERROR_LAUNCH_TIMEOUT, "a block does not end"};
  if (caught_signal == SIGFPE) return {false, CUDA_ERROR_LAUNCH_FAILED, "integer division by zero"};
  if (caught_signal == SIGILL) return {false, CUDA_ERROR_ILLEGAL_INSTRUCTION, "illegal instruction"};
  Lock lock(driver_mutex());
  return {false, CUDA_ERROR_ILLEGAL_ADDRESS, "illegal address: " + describe_address(caught_address)};
}

}  // namespace

void start_without_signals(void (*body)()) {
  // Go insists on SA_ONSTACK, and its own handler on running with every signal blocked.
  struct sigaction action = {};
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART;
  sigfillset(&action.sa_mask);
  for (int number : kFaults) {
    sigaction(number, nullptr, &previous[number]);
    sigaction(number, &action, nullptr);
  }
  sigset_t blocked = all_but_faults(), before;
  pthread_sigmask(SIG_SETMASK, &blocked, &before);
  std::thread(body).detach();
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

void catch_faults_on_this_thread() {
  static char room[256 << 10];
  stack_t stack = {room, 0, sizeof room};
  sigaltstack(&stack, nullptr);
  start_watchdog();
}

Outcome run_guarded(const std::function<bool()>& step) {
  static const pid_t self = gettid();
  caught_signal = 0;
  if (sigsetjmp(escape, 0)) {
    guarded_thread = 0;
    Outcome outcome = caught_signal ? after_signal() : raised;
    outcome.why += simt::abandon_grid();
    return outcome;
  }
  guarded_thread = self;
  bool done = step();
  guarded_thread = 0;
  return {done};
}

void raise_fault(CUresult code, std::string why) {
  raised = {false, code, std::move(why)};
  siglongjmp(escape, 1);
}

}  // namespace standin
