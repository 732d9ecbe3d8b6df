// Linked with --wrap=main.
#include <cstring>

#include "abi.hpp"

static void answer(int *out) { *out = 42; }

int main(int count, char **arguments) {
    void *future;
    _dfr_create_async_task(work(answer), nullptr, 0, 1, &future, sizeof(int), SCALAR);
    return count == 2 && std::strcmp(arguments[1], "argument") == 0 ? *static_cast<int *>(_dfr_await_future(future)) : 1;
}
