// Collects what a host and its children print.
#pragma once

#include "abuse.hpp"

struct Output {
    char text[8192] = {};

    /// Runs `body` as a host whose output goes to a file, fully buffered, and which ends by `exit`.
    template <class Body> explicit Output(Body body, Here here = {}) {
        FILE *file = std::tmpfile();
        CHECK(file && fcntl(fileno(file), F_SETFL, O_APPEND) == 0);
        int code = Host([&] {
            CHECK(dup2(fileno(file), 1) == 1 && dup2(fileno(file), 2) == 2);
            std::setvbuf(stdout, nullptr, _IOFBF, BUFSIZ);
            body();
            std::exit(0);
        }).end(here);
        CHECK(pread(fileno(file), text, sizeof text - 1, 0) >= 0);
        std::fclose(file);
        if (code != 0) fail(here.file, here.line, "the host ended with %d, and printed: %s", code, text);
        note("the output \"%.200s\"", text);
    }

    int count(const char *part) const {
        int found = 0;
        for (const char *at = text; (at = std::strstr(at, part)); at++) found++;
        return found;
    }
};
