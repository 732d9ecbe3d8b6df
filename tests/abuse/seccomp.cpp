#include "seccomp.hpp"

#include <linux/filter.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/socket.h>

namespace {

/// A descriptor on which `sendmsg` always works, so that the listener can be handed over.
constexpr int EXEMPT = 200;

int install(Calls calls, uint32_t action, unsigned flags) {
    std::vector<sock_filter> code = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_sendmsg, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, EXEMPT, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
    };
    for (long call : calls) {
        code.push_back(BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, uint32_t(call), 0, 1));
        code.push_back(BPF_STMT(BPF_RET | BPF_K, action));
    }
    code.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW));
    const sock_fprog program = {uint16_t(code.size()), code.data()};
    CHECK_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
    int result = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &program);
    if (result < 0) skip("this system does not allow the seccomp filter");
    return result;
}

/// A message of one byte and one descriptor.
struct Parcel {
    char byte = 0;
    iovec data = {&byte, 1};
    alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
    msghdr message = {nullptr, 0, &data, 1, control, sizeof control, 0};
    cmsghdr *header = CMSG_FIRSTHDR(&message);
};

}  // namespace

void refuse_calls(Calls calls, int code) { install(calls, SECCOMP_RET_ERRNO | code, 0); }

void refer_calls(Calls calls, int socket) {
    CHECK_EQ(dup3(socket, EXEMPT, O_CLOEXEC), EXEMPT);
    int listener = install(calls, SECCOMP_RET_USER_NOTIF, SECCOMP_FILTER_FLAG_NEW_LISTENER);
    Parcel parcel;
    parcel.header->cmsg_len = CMSG_LEN(sizeof listener);
    parcel.header->cmsg_level = SOL_SOCKET;
    parcel.header->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(parcel.header), &listener, sizeof listener);
    CHECK_EQ(sendmsg(EXEMPT, &parcel.message, 0), 1);
    close(listener);
    close(EXEMPT);
}

Referee::Referee(int socket) {
    Parcel parcel;
    if (recvmsg(socket, &parcel.message, 0) == 1) std::memcpy(&listener, CMSG_DATA(parcel.header), sizeof listener);
}

bool Referee::receive(seccomp_notif &call) {
    pollfd ready = {listener, POLLIN, 0};
    return poll(&ready, 1, 1) == 1 && ready.revents & POLLIN && ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, &call) == 0;
}

void Referee::answer(const seccomp_notif &call, int code) {
    seccomp_notif_resp response = {call.id, 0, -code, code ? 0 : uint32_t(SECCOMP_USER_NOTIF_FLAG_CONTINUE)};
    // ENOENT: the caller was killed or interrupted meanwhile.
    if (ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND, &response) != 0 && errno != ENOENT)
        skip("this kernel cannot let a referred system call go on");
}
