#include "threads.h"

#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

namespace specjax {
namespace {

// Long enough to bridge the host's work between two rounds.
constexpr auto kSpinTime = std::chrono::milliseconds(2);

// One turn of a spin loop. Now and then it yields the core to other threads.
void relax(unsigned spins) {
  if (spins % 256 == 0) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

class ThreadPool {
 public:
  explicit ThreadPool(int threads) : shares_(threads) {
    try {
      for (int id = 1; id < threads; ++id) std::thread([this, id] { serve(id); }).detach();
    } catch (const std::system_error&) {
      // The shares of threads that could not start are stolen by the others.
    }
  }

  // Returns false, having run nothing, if another caller is using the pool.
  bool try_run(int64_t count, Task task, const void* context) {
    std::unique_lock<std::mutex> owner(owner_, std::try_to_lock);
    if (!owner) return false;
    const int64_t threads = shares_.size();
    for (int64_t id = 0; id < threads; ++id) {
      shares_[id].next.store(count * id / threads, std::memory_order_relaxed);
      shares_[id].end = count * (id + 1) / threads;
    }
    task_ = task;
    context_ = context;
    std::fegetenv(&rounding_);
    ++epoch_;
    if (sleepers_ > 0) {
      std::lock_guard<std::mutex> lock(sleep_);
      wake_.notify_all();
    }
    work(0);
    // Close the step, so that a thread that wakes up late skips it and need not be waited for.
    ++epoch_;
    for (unsigned spins = 1; working_ > 0; ++spins) relax(spins);
    return true;
  }

 private:
  struct alignas(64) Share {
    std::atomic<int64_t> next{0};
    int64_t end = 0;
  };

  void work(size_t id) {
    for (size_t offset = 0; offset < shares_.size(); ++offset) {
      Share& share = shares_[(id + offset) % shares_.size()];
      for (int64_t index; (index = share.next++) < share.end;) task_(context_, index);
    }
  }

  uint64_t next_epoch(uint64_t seen) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    for (unsigned spins = 1; epoch_ == seen; ++spins) {
      relax(spins);
      if (spins % 256 == 0 && std::chrono::steady_clock::now() > deadline) {
        std::unique_lock<std::mutex> lock(sleep_);
        ++sleepers_;
        wake_.wait(lock, [&] { return epoch_ != seen; });
        --sleepers_;
      }
    }
    return epoch_;
  }

  void serve(size_t id) {
    for (uint64_t seen = 0;;) {
      seen = next_epoch(seen);
      if (seen % 2 == 0) continue;
      ++working_;
      if (epoch_ == seen) {
        // XLA flushes denormals on its threads; a result must not depend on who computed it.
        std::fesetenv(&rounding_);
        work(id);
      }
      --working_;
    }
  }

  std::vector<Share> shares_;
  Task task_ = nullptr;
  const void* context_ = nullptr;
  std::fenv_t rounding_;
  alignas(64) std::atomic<uint64_t> epoch_{0};  // odd while a step is open
  alignas(64) std::atomic<int> working_{0};
  std::atomic<int> sleepers_{0};
  std::mutex owner_, sleep_;
  std::condition_variable wake_;
};

int thread_count = 1;

}  // namespace

void set_thread_count(int count) { thread_count = count; }

void run_tasks(int64_t count, Task task, const void* context) {
  static ThreadPool* pool = new ThreadPool(thread_count);  // never freed: its threads outlive main
  if (count > 1 && pool->try_run(count, task, context)) return;
  for (int64_t index = 0; index < count; ++index) task(context, index);
}

void* scratch_bytes(Scratch use, size_t bytes) {
  struct alignas(64) Line {
    char bytes[64];
  };
  thread_local std::vector<Line> buffers[3];
  std::vector<Line>& buffer = buffers[static_cast<int>(use)];
  if (buffer.size() * sizeof(Line) < bytes) buffer.resize(bytes / sizeof(Line) + 1);
  return buffer.data();
}

}  // namespace specjax
