// None of these may compile. misuse.sh checks that each gets the message beside it.
#include <distworker/distworker.hpp>

using namespace distworker;

void misuse(Worker& w, Callable<Span<double>> on_span, Callable<double> on_value, const int fixed) {
    std::vector<double> v;
    long x = 0, *pointer = &x;
    (void)in(std::vector<int>(3));                    // error: would be gone before the task runs
    (void)in(1.5);                                    // error: pass it without in()
    (void)in(pointer);                                // error: a pointer needs a count
    (void)out(fixed);                                 // error: need memory that is not const
    (void)w.alloc<std::string>(1);                    // error: the arena holds trivially copyable
    (void)w.define("generic", [](auto) {});           // error: parameters of known types
    w.submit([](long) {}, out(x));                    // error: or the task writes to a copy
    w.submit([](Span<double>) {}, in(v));             // error: cannot be called with these
    w.submit([] { return false; });                   // error: a task returns nothing
    w.submit([](std::string) {}, std::string());      // error: must be trivially copyable
    w.submit(on_span, in(v));                         // error: in() gives a const view
    w.submit(on_span, Span<double>());                // error: pass in(x), out(x) or inout(x)
    w.submit(on_value, in(x));                        // error: takes this parameter by value
    w.submit(on_value, pointer);                      // error: does not convert
    w.submit(on_value);                               // error: another number of arguments
    w.async([](int*) {}, Future<int>());              // error: a Future<T> gives const T&
    w.async([] {}, Future<void>());                   // error: has no value to pass
    w.submit([](int i) { return i; }, Future<int>()); // error: use async for a task with a result
    Updates().set(1, in(v));                          // error: not its memory
    w.submit(on_span, in_each(v));                    // error: a list of arguments as Views
    w.submit(Callable<Views<double&>>(), in(v));      // error: the task takes Views
}
