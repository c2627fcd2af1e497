// A spinning thread pool: a pass has hundreds of short parallel steps, too short to sleep between.
#pragma once

#include <cstddef>
#include <cstdint>

namespace specjax {

using Task = void (*)(const void* context, int64_t index);

// Runs task(context, 0..count-1). Each thread starts on its own contiguous share, then steals.
void run_tasks(int64_t count, Task task, const void* context);

// Takes effect if called before the first parallel step.
void set_thread_count(int count);

// Memory owned by the calling thread, 64-byte aligned, valid until it next asks for that use.
enum class Scratch { kShared, kTask, kCounts };
void* scratch_bytes(Scratch use, size_t bytes);

}  // namespace specjax
