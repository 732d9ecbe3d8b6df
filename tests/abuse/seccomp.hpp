// Makes system calls fail for this process and all that it starts. Skips the case if it cannot.
#pragma once

#include <linux/seccomp.h>

#include "abuse.hpp"

using Calls = std::initializer_list<long>;

/// The calls fail with `code` from now on.
void refuse_calls(Calls calls, int code);

/// Each of the calls now waits for a verdict from whoever holds the other end of `socket`.
void refer_calls(Calls calls, int socket);

/// The other end of `refer_calls`.
class Referee {
  public:
    /// Gives up, and is not `connected`, if the socket closes first.
    explicit Referee(int socket);
    ~Referee() { close(listener); }
    bool connected() const { return listener >= 0; }

    /// Waits a moment for a call. `verdict` takes its number, and gives an errno or 0 to let it run.
    template <class Verdict> void judge(Verdict verdict) {
        seccomp_notif call = {};
        if (receive(call)) answer(call, verdict(call.data.nr));
    }

  private:
    int listener = -1;
    bool receive(seccomp_notif &call);
    void answer(const seccomp_notif &call, int code);
};
