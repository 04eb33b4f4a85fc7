#include "pool.h"

#include <chrono>
#include <stdexcept>

namespace kvchat {
namespace {

// Long enough to bridge the Python between two decode steps; then an idle pool sleeps.
constexpr auto kPatience = std::chrono::milliseconds(2);

template <class Ready>
bool spin_until(Ready ready) {
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  do {
    for (int i = 0; i < 1024; i++) {
      if (ready()) return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("yield");
#endif
    }
    std::this_thread::yield();  // the thread that we wait for may need this very core
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

}  // namespace

Pool::Pool(int threads) : queues_(threads > 0 ? threads : throw std::invalid_argument("a pool needs a thread")) {
  try {
    for (int thread = 1; thread < threads; thread++) workers_.emplace_back(&Pool::serve, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  {
    std::lock_guard lock(sleep_mutex_);
    stopping_ = true;
    round_++;
  }
  wake_.notify_all();
  for (auto& worker : workers_) worker.join();
}

int Pool::Queue::take(bool from_front) {
  uint64_t seen = range.load();
  while (true) {
    const uint32_t front = seen >> 32, back = uint32_t(seen);
    if (front >= back) return -1;
    if (range.compare_exchange_weak(seen, from_front ? seen + (1ull << 32) : seen - 1))
      return from_front ? front : back - 1;
  }
}

void Pool::drain(int thread) {
  int finished = 0;
  for (int i = 0; i < threads(); i++) {
    Queue& queue = queues_[(thread + i) % threads()];
    // task_ is read only while a task is held, and cannot change until that task is reported.
    for (int task; (task = queue.take(i == 0)) >= 0; finished++) (*task_)(task, thread);
  }
  if (finished) unfinished_ -= finished;
}

void Pool::run(int tasks, const Task& task) {
  if (tasks <= 1 || threads() == 1) {
    for (int i = 0; i < tasks; i++) task(i, 0);
    return;
  }
  task_ = &task;
  unfinished_ = tasks;
  const auto boundary = [&](uint64_t thread) { return thread * tasks / threads(); };
  for (int thread = 0; thread < threads(); thread++) queues_[thread].range = boundary(thread) << 32 | boundary(thread + 1);
  round_++;
  if (sleepers_) {
    std::lock_guard lock(sleep_mutex_);
    wake_.notify_all();
  }
  drain(0);
  while (!spin_until([&] { return unfinished_ == 0; })) {}
}

void Pool::serve(int thread) {
  for (uint64_t served = 0;;) {
    const auto has_work = [&] { return round_ != served; };
    if (!spin_until(has_work)) {
      std::unique_lock lock(sleep_mutex_);
      sleepers_++;
      wake_.wait(lock, has_work);
      sleepers_--;
    }
    served = round_;
    if (stopping_) return;
    drain(thread);
  }
}

}  // namespace kvchat
