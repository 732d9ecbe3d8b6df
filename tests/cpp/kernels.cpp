// Functions that spawned children load: one written with the wrapper, and one without.
#include <distworker/distworker.hpp>

extern "C" int32_t scale(const DistCall* call) {
    return distworker::invoke(call, [](distworker::Span<double> x, double factor) {
        if (factor == 0) throw std::domain_error("a factor of zero");
        for (double& value : x) value *= factor;
    });
}

extern "C" int32_t add_fields(const DistCall* call) {
    struct Params {
        char a;
        double b;
        short c;
    };
    if (call->params_bytes != sizeof(Params)) return dist_call_fail(call, "not the size of a struct");
    const auto* params = static_cast<const Params*>(call->params);
    *static_cast<double*>(call->args[0].ptr) = params->a + params->b + params->c;
    return 0;
}
