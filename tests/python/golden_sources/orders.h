// golden_fixtures.py has the same numbers. With any other, the scalars are written to the output.
enum { COPY = 1000, HALF, NOTHING, CRASH, LOOP, OVERRUN, OVERRUN_FAR, OVERRUN_HOST, REFUSE, FORGET, INCREMENT, ENVIRONMENT };
