/* Takes a number through the memory of the CPU device, which the library has to find. */
#include <distworker/distworker.h>
#include <stdio.h>

int main(void) {
    DistDeviceConfig config = {.size = sizeof config, .runtime = "cpu"};
    DistDevice *device = NULL;
    int there = 42, back = 0;
    void *memory;
    int failed = dist_device_create(&config, &device) ||
                 dist_device_upload(device, &there, sizeof there, NULL, &memory) ||
                 dist_device_read(device, &back, memory, sizeof back);
    if (failed) puts(dist_last_error());
    else printf("%d\n", back);
    return dist_device_destroy(device) || failed;
}
