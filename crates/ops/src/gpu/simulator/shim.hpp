// Lets a kernel's source compile as C++, and runs it on the host.
//
// Each thread of a block is a fiber, so barriers, shuffles and shared memory mean what they do on
// a card. A fiber runs until it has to wait, in rising order in even blocks and in falling order
// in odd ones, so that a missing barrier gives a wrong result.

#undef _FORTIFY_SOURCE
#include <math.h>
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static

static struct { unsigned x; } threadIdx, blockIdx;

namespace simulator {

enum { THREADS = 256, LANES = 32, STACK_BYTES = 1 << 16 };
enum Outcome { DONE, WRONG_ARGUMENTS, DEADLOCK };

struct Barrier { unsigned arrived, round; };

static jmp_buf scheduler, fibers[THREADS];
static bool is_running[THREADS];
static unsigned long progress;
static Barrier of_block, of_warps[THREADS / LANES];
static void (*job)(void **);
static void **job_arguments;

// Unlike swapcontext, these make no system call.
static void __attribute__((noinline)) pass(jmp_buf from, jmp_buf to) {
    if (!_setjmp(from)) _longjmp(to, 1);
}

static void wait_at(Barrier &barrier, unsigned threads) {
    unsigned round = barrier.round;
    progress++;
    if (++barrier.arrived == threads) barrier.arrived = 0, barrier.round++;
    do pass(fibers[threadIdx.x], scheduler);
    while (barrier.round == round);
}

static void fiber() {
    for (;;) {
        pass(fibers[threadIdx.x], scheduler);
        job(job_arguments);
        is_running[threadIdx.x] = false, progress++;
    }
}

static void __attribute__((noinline)) start_fiber() {
    static char stacks[THREADS][STACK_BYTES];
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stacks[threadIdx.x], context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, fiber, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
}

static Outcome run(unsigned blocks) {
    static bool has_fibers;
    for (threadIdx.x = 0; !has_fibers && threadIdx.x < THREADS; threadIdx.x++) start_fiber();
    has_fibers = true, of_block = {};
    memset(of_warps, 0, sizeof of_warps);
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
        memset(is_running, true, sizeof is_running);
        while (memchr(is_running, true, THREADS)) {
            unsigned long before = progress;
            for (unsigned turn = 0; turn < THREADS; turn++) {
                threadIdx.x = blockIdx.x % 2 ? THREADS - 1 - turn : turn;
                if (is_running[threadIdx.x]) pass(scheduler, fibers[threadIdx.x]);
            }
            if (progress == before) return has_fibers = false, DEADLOCK;
        }
    }
    return DONE;
}

// The codes of `Arguments::kinds`. A card would take any bytes for any parameter.
template <class Type> struct Kind { enum { CODE = sizeof(Type) }; };
template <class Type> struct Kind<Type *> { enum { CODE = 1 }; };
template <> struct Kind<float> { enum { CODE = 2 }; };
template <> struct Kind<unsigned> { enum { CODE = 3 }; };

template <unsigned... AT> struct Indices {};
template <unsigned COUNT, unsigned... AT> struct Below : Below<COUNT - 1, COUNT - 1, AT...> {};
template <unsigned... AT> struct Below<0, AT...> : Indices<AT...> {};

template <class... Types, unsigned... AT> void call(void (*kernel)(Types...), void **arguments, Indices<AT...>) {
    kernel(*(Types *)arguments[AT]...);
}

template <auto KERNEL, class... Types>
Outcome launch(void (*)(Types...), unsigned blocks, void **arguments, const unsigned *kinds, unsigned count) {
    const unsigned expected[] = {Kind<Types>::CODE...};
    if (count != sizeof...(Types) || memcmp(kinds, expected, sizeof expected)) return WRONG_ARGUMENTS;
    job = [](void **arguments) { call(KERNEL, arguments, Below<sizeof...(Types)>()); };
    job_arguments = arguments;
    return run(blocks);
}

} // namespace simulator

#define SIMULATE(name) \
    extern "C" __attribute__((visibility("default"))) int simulate_##name( \
        unsigned blocks, void **arguments, const unsigned *kinds, unsigned count) { \
        return simulator::launch<name>(name, blocks, arguments, kinds, count); \
    }

static void __syncthreads() { simulator::wait_at(simulator::of_block, simulator::THREADS); }

// Two sets of slots take turns, so that one wait is enough.
template <class Number> static Number __shfl_xor_sync(unsigned, Number value, int distance) {
    using namespace simulator;
    static Number slots[2][THREADS];
    Barrier &barrier = of_warps[threadIdx.x / LANES];
    Number *own = slots[barrier.round % 2];
    own[threadIdx.x] = value;
    wait_at(barrier, LANES);
    return own[threadIdx.x ^ distance];
}

static unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
static unsigned atomicAdd(unsigned *sum, unsigned term) { return (*sum += term) - term; }
static float __fmul_rn(float a, float b) { return a * b; }

static unsigned __float_as_uint(float value) {
    unsigned bits;
    return memcpy(&bits, &value, sizeof bits), bits;
}

static float __uint_as_float(unsigned bits) {
    float value;
    return memcpy(&value, &bits, sizeof value), value;
}
