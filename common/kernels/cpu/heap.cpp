// torch's allocator for large CPU tensors: one region of huge pages, which holds nothing else and is never given back.
//
// malloc suits training badly. If it maps each tensor afresh, the kernel zeroes its pages again in every step. If it
// keeps them in its heap, small objects settle between them, large tensors no longer fit, and the heap keeps growing.

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <sys/mman.h>

#include <map>
#include <mutex>

namespace {

constexpr size_t SMALLEST = 1 << 16, ALIGNMENT = 64;

struct Heap final : c10::Allocator {
    std::mutex mutex;
    std::map<char *, size_t> gaps, taken;  // start: bytes

    // The lowest gap that fits, so that the end of the region stays untouched. Null if there is none.
    void *take(size_t bytes) {
        std::lock_guard lock(mutex);
        for (auto [start, room] : gaps) {
            if (room < bytes) continue;
            size_t used = taken[start] = (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
            gaps.erase(start);
            if (room > used) gaps[start + used] = room - used;
            return start;
        }
        return nullptr;
    }

    // False if the block is not one of ours.
    bool give_back(char *start) {
        std::lock_guard lock(mutex);
        auto block = taken.extract(start);
        if (!block) return false;
        auto gap = gaps.insert(std::move(block)).position;
        if (gap != gaps.begin() && std::prev(gap)->first + std::prev(gap)->second == start) --gap;
        while (auto next = gaps.extract(gap->first + gap->second)) gap->second += next.mapped();
        return true;
    }

    c10::DataPtr allocate(size_t bytes) override {
        void *data = bytes >= SMALLEST ? take(bytes) : nullptr;
        if (!data) data = c10::alloc_cpu(bytes);  // which also raises torch's usual error when memory runs out
        c10::profiledCPUMemoryReporter().New(data, bytes);
        return {data, data, raw_deleter(), c10::Device(c10::DeviceType::CPU)};
    }

    c10::DeleterFnPtr raw_deleter() const override;
    void copy_data(void *to, const void *from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

Heap &heap = *new Heap;  // never destroyed, because tensors outlive static objects

c10::DeleterFnPtr Heap::raw_deleter() const {
    return [](void *data) {
        if (!data) return;
        c10::profiledCPUMemoryReporter().Delete(data);
        if (!heap.give_back(static_cast<char *>(data))) c10::free_cpu(data);
    };
}

}  // namespace

// `bytes` is address space: a page costs memory once it is touched. If even that is refused, torch's allocator stays.
extern "C" void install(size_t bytes) {
    void *start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) return;
#ifdef MADV_HUGEPAGE
    madvise(start, bytes, MADV_HUGEPAGE);
#endif
    heap.gaps[static_cast<char *>(start)] = bytes / ALIGNMENT * ALIGNMENT;
    c10::SetCPUAllocator(&heap);
}
