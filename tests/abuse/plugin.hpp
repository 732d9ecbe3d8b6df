// What the functions of plugin.cpp exchange with the cases.
#pragma once

/// Written by `report` into its first argument.
struct Report {
    int pid, device_id;
    /// How often `on_start` has run in this process.
    int starts;
    /// The plugin's variable `plugin_mark`, which a fork copies and a fresh program does not.
    int mark;
    const void *user, *address;
};
