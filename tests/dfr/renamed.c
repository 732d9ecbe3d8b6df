/* Built twice, as two circuits that differ only in the name of their work function. */
void NAME(long *out) { *out = 1; }
